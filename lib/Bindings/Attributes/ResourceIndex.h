/// The resources of one module, grouped into named weights, and the batch of
/// replacements that is staged for them.

#pragma once

#include "Arrays/Inputs.h"
#include "Attributes/BlobTable.h"

#include <deque>
#include <memory_resource>

namespace mlir_weights {

class ResourceIndex {
public:
  using Uses = std::vector<ModuleScan<Ref>::Use>;

  /// One attribute of a weight.
  struct Attribute {
    Ref ref;
    /// Null if we did not create it.
    Resource *resource = nullptr;
    const BlobTable::Entry *placeholder = nullptr;
    size_t weight = 0;
    /// The weight's next attribute. Lowerings give one blob several types.
    Attribute *next = nullptr;
    Ref replacement = {};
  };

  struct Weight {
    std::string name;
    Attribute *first, *last;
  };

  /// `table` describes the placeholders in `op`, and may be null.
  ResourceIndex(nb::handle op, const ScanOptions &options,
                const BlobTable *table);
  ResourceIndex(const ResourceIndex &) = delete;
  ResourceIndex &operator=(const ResourceIndex &) = delete;
  ~ResourceIndex() = default;

  /// Groups the attributes into weights, and returns their distinct names.
  /// `keyNames` has the name of each key that is not its own name.
  nb::list assignNames(const nb::dict &keyNames);

  Attribute *findAttribute(void *pointer);
  /// The key of each of `attributes`.
  const std::vector<std::string> &getKeys();
  std::optional<StoredBlob> getBlob(size_t weight);
  /// Throws unless `type` has a static shape and one of our element types.
  const TensorType &requireType(const Ref &type);

  /// Imports `array` as the new data of `weight`. Returns false, and stages
  /// nothing, if it is not compatible.
  bool stageArray(size_t weight, nb::handle array, nb::handle label,
                  int64_t alignment);
  /// Creates the resources for the staged arrays, and for the placeholders that
  /// have no replacement.
  void bindStaged();
  /// Creates a resource on `input` as an attribute of each of `types`.
  std::vector<Ref> createResource(Input &input, nb::handle name,
                                  const std::vector<Ref> &types,
                                  int64_t alignment);
  std::vector<Ref> declare(const std::string &name,
                           const std::vector<Ref> &types);

  /// Sets each direct use to its replacement, or back to the original.
  void applyReplacements(bool isUndo);
  /// The name of each key that is not its own name, after the replacements.
  nb::dict getKeyNames();

  Context context;
  ModuleScan<Ref> scan;
  std::vector<Attribute> attributes;
  std::vector<Weight> weights;
  const BlobTable *table;

private:
  struct StagedArray {
    size_t weight;
    Input input;
    int64_t alignment;
  };

  const std::optional<TensorType> &describe(const Ref &type);
  std::vector<Ref> getTypes(const Weight &weight) const;
  void setReplacements(const Weight &weight, std::vector<Ref> replacements);
  void resolveCollisions(const std::vector<size_t> &colliding,
                         const nb::dict &keyNames);

  nb::list names;
  std::pmr::monotonic_buffer_resource arena;
  std::pmr::unordered_map<void *, Attribute *> byPointer{&arena};
  std::unordered_map<void *, std::optional<TensorType>> descriptions;
  std::vector<std::string> keys;
  std::deque<StagedArray> staged;
  /// The attributes that this index created, and the name of each.
  std::vector<Ref> created;
  std::vector<nb::object> createdNames;
};

} // namespace mlir_weights
