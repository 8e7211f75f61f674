/// The C API of a host that is already loaded. We link no MLIR, so its types
/// are declared here and its functions are looked up at run time.

#pragma once

#include "mlir-weights/Core/ElementType.h"

#include <memory>

namespace mlir_weights {

template <typename Tag> struct Handle {
  void *ptr;
};
using MlirAttribute = Handle<struct AttributeTag>;
using MlirBlock = Handle<struct BlockTag>;
using MlirContext = Handle<struct ContextTag>;
using MlirDialect = Handle<struct DialectTag>;
using MlirIdentifier = Handle<struct IdentifierTag>;
using MlirLocation = Handle<struct LocationTag>;
using MlirModule = Handle<struct ModuleTag>;
using MlirOperation = Handle<struct OperationTag>;
using MlirOpOperand = Handle<struct OperandTag>;
using MlirRegion = Handle<struct RegionTag>;
using MlirValue = Handle<struct ValueTag>;
using MlirDiagnostic = Handle<struct DiagnosticTag>;
using MlirType = Handle<struct TypeTag>;

struct MlirStringRef {
  const char *data;
  size_t length;
};

struct MlirNamedAttribute {
  MlirIdentifier name;
  MlirAttribute attribute;
};

struct MlirOperationState {
  MlirStringRef name;
  MlirLocation location;
  /// Results, operands, regions, successors and attributes. MLIR fills them in.
  struct {
    intptr_t count;
    void *items;
  } lists[5];
  bool enableResultTypeInference;
};

// NOLINTBEGIN(performance-enum-size): these are C enums.
enum MlirWalkOrder : int { MlirWalkPreOrder };
enum MlirWalkResult : int { MlirWalkResultAdvance };
// NOLINTEND(performance-enum-size)

struct MlirLogicalResult {
  int8_t value;
};

using MlirDiagnosticHandlerID = uint64_t;
using MlirDiagnosticHandler = MlirLogicalResult (*)(MlirDiagnostic, void *);
using MlirStringCallback = void (*)(MlirStringRef, void *);
using MlirOperationWalkCallback = MlirWalkResult (*)(MlirOperation, void *);

inline MlirStringRef wrap(std::string_view text) {
  return {text.data(), text.size()};
}
inline std::string_view unwrap(MlirStringRef text) {
  return {text.data, text.length};
}

struct CApi {
  /// The C API behind a loaded extension module; null if any of it is hidden.
  static std::unique_ptr<CApi> load(const char *extensionPath);

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define MLIR_FUNCTION(result, name, parameters) result(*name) parameters;
#include "mlir-weights/Mlir/CApi.def"

  /// `mlir<floatClass>TypeGet` for each element type; null if the host lacks
  /// it.
  std::array<MlirType (*)(MlirContext), kNumElementTypes> floatTypeGet;
  /// Null in hosts that have no transient scopes.
  bool (*mlirContextIsInTransientScope)(MlirContext);
};

} // namespace mlir_weights
