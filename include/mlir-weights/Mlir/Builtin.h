/// Types, attributes and operations, through a host's C API.

#pragma once

#include "mlir-weights/Core/Tensor.h"
#include "mlir-weights/Mlir/CApi.h"

#include <functional>
#include <optional>

namespace mlir_weights {

struct TensorType {
  Dims shape;
  /// Null if the element type is unsupported.
  const ElementType *element = nullptr;
  bool isSignless = false;
};

bool isSignlessSpelling(std::string_view element);

/// Whether an array may supply a weight of `type`. Lowerings make integers
/// signless, add axes of size 1, and store booleans as bytes.
bool isCompatible(const Dims &shape, const ElementType &element,
                  const TensorType &type);

/// Null if the host lacks the element type.
MlirType getTensorType(const CApi &api, MlirContext context, const Dims &shape,
                       const ElementType &element);

/// Empty unless `type` is shaped, and all of its sizes are known.
std::optional<TensorType> describeType(const CApi &api, MlirType type);

std::string printType(const CApi &api, MlirType type);
std::string printAttribute(const CApi &api, MlirAttribute attribute);

/// Streams the bytecode of `op`. `sink` may throw.
void writeBytecode(const CApi &api, MlirOperation op,
                   const std::function<void(std::string_view)> &sink);

/// Parses bytecode or NUL-terminated text in place. Null on failure, for
/// which no diagnostic is printed.
MlirModule parseModule(const CApi &api, MlirContext context,
                       std::string_view source);

/// Appends a public, immutable `ml_program.global` for each name and value.
void appendGlobals(
    const CApi &api, MlirContext context, MlirModule module,
    const std::vector<std::pair<std::string, MlirAttribute>> &globals);

} // namespace mlir_weights
