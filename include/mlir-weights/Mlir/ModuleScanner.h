/// Finds the resources, constants and symbol uses of a module in one walk.

#pragma once

#include "mlir-weights/Mlir/CApi.h"

#include <string>
#include <vector>

namespace mlir_weights {

/// An operation that holds a constant in one of `attributeNames`, and no
/// resource or symbol reference in any other inherent attribute.
struct ConstantOpSpec {
  std::string operationName;
  std::vector<std::string> attributeNames;
};

struct ScanOptions {
  std::vector<ConstantOpSpec> constantOps;
  std::string metadataName;
};

/// `Ref` identifies an operation, a name or an attribute.
template <typename Ref> struct ModuleScan {
  struct Use {
    Ref operation, name, attribute;
  };
  /// Attributes that are a resource, and those that have one nested in them.
  std::vector<Use> directUses, nestedUses;
  /// The value of each operation in `ScanOptions::constantOps`.
  std::vector<Use> constants;
  /// Attributes that are or contain a symbol reference.
  std::vector<Use> symbolUses;
  /// Attributes named `ScanOptions::metadataName`.
  std::vector<Use> metadata;
  /// Every resource attribute, in order of appearance, possibly repeated.
  std::vector<Ref> resources;
  /// Attributes of other dialects, which the C API cannot look into.
  std::vector<Ref> opaque;
};

ModuleScan<void *> scanModule(const CApi &api, MlirOperation root,
                              const ScanOptions &options);

/// `root` and the operations nested in it, parents first.
std::vector<MlirOperation> listOperations(const CApi &api, MlirOperation root);

} // namespace mlir_weights
