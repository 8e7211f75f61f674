/// The state for one context: the resources that this library created in it,
/// and the live views of its memory. A registry has the lifetime of its
/// context.
///
/// `ResourceRegistry::find` and `Resource::release` are safe on any thread.
/// Callers serialise the rest.

#pragma once

#include "mlir-weights/Core/Memory.h"
#include "mlir-weights/Mlir/CApi.h"

#include <deque>
#include <functional>
#include <map>
#include <memory_resource>
#include <string>
#include <unordered_map>
#include <vector>

namespace mlir_weights {

class ResourceRegistry;

struct Resource {
  /// The weight's name. MLIR's key differs if that name was taken.
  std::string name;
  /// Null if there is no blob.
  const char *data = nullptr;
  int64_t size = 0;
  int64_t alignment = 1;
  /// Null if the bytes are the context's own.
  std::shared_ptr<Memory> memory;
  std::shared_ptr<ResourceRegistry> registry;

  /// The blob's deleter, which the host calls once.
  void release();
};

class ResourceRegistry : public std::enable_shared_from_this<ResourceRegistry> {
public:
  static ResourceRegistry *find(MlirContext context);

  /// Starts a registry, and returns its sentinel. The caller puts that into the
  /// context as a blob that nothing uses, and its release ends the registry.
  static Resource &open(MlirContext context);

  /// Returns an unused key that starts with `key`. MLIR would find
  /// one too, but in time that grows with each repeat.
  std::string reserveKey(std::string key);

  /// Registers a resource, which must get one `release` if it has a blob.
  Resource &add(Resource resource);

  /// Records the attribute of `resource`. Its key is read only on demand, as
  /// that requires printing.
  void setAttribute(Resource &resource, MlirAttribute attribute);
  Resource *findByAttribute(MlirAttribute attribute);

  bool hasResources() const { return resources.size() > 1; }

  using KeyReader = std::function<std::vector<std::string>(
      const std::vector<MlirAttribute> &)>;
  void setKey(Resource &resource, std::string key);
  /// For another attribute on the same blob, such as one of another type.
  Resource *findByKey(const std::string &key, const KeyReader &readKeys);

  /// The start and size of each live view of context-owned bytes. Such a view
  /// retains the context, so a blob within it must not retain the view: that
  /// would be a reference cycle.
  using ViewedRanges = std::multimap<const char *, int64_t>;
  ViewedRanges viewedRanges;

  /// For the copies that become this context's blobs.
  Arena copies;

private:
  friend struct Resource;
  bool isViewed(const char *data, int64_t size) const;

  MlirContext context = {};
  /// Nothing is removed from a registry, so its entries need no free().
  std::pmr::monotonic_buffer_resource arena;
  std::pmr::deque<Resource> resources{&arena};
  /// By the hash of a key: a collision only gives a suffix that was not needed.
  std::pmr::unordered_map<size_t, uint32_t> keyUseCounts{&arena};
  std::vector<std::pair<Resource *, MlirAttribute>> created;
  /// Each index is filled on demand, with `created` up to its count.
  std::pmr::unordered_map<void *, Resource *> byAttribute{&arena};
  std::unordered_map<std::string, Resource *> byKey;
  size_t countByAttribute = 0, countByKey = 0;
};

} // namespace mlir_weights
