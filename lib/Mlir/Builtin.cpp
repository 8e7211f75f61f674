#include "mlir-weights/Mlir/Builtin.h"

#include "Callback.h"

#include <algorithm>

namespace mlir_weights {
namespace {

template <typename Subject>
void streamToSink(void (*writer)(Subject, MlirStringCallback, void *),
                  Subject subject,
                  const std::function<void(std::string_view)> &sink) {
  GuardedCallback<std::string_view> callback(sink);
  writer(
      subject,
      [](MlirStringRef piece, void *data) {
        GuardedCallback<std::string_view>::call(unwrap(piece), data);
      },
      &callback);
  callback.rethrow();
}

template <typename Subject>
std::string printToString(void (*printer)(Subject, MlirStringCallback, void *),
                          Subject subject) {
  std::string text;
  streamToSink(printer, subject,
               [&](std::string_view piece) { text += piece; });
  return text;
}

MlirType getElementType(const CApi &api, MlirContext context,
                        const ElementType &element) {
  if (element.floatClass) {
    auto *get = api.floatTypeGet[element.index()];
    if (!get)
      return {};
    return element.kind == Kind::Complex ? api.mlirComplexTypeGet(get(context))
                                         : get(context);
  }
  if (element.kind == Kind::Unsigned)
    return api.mlirIntegerTypeUnsignedGet(context, element.bits);
  if (element.name[0] == 's')
    return api.mlirIntegerTypeSignedGet(context, element.bits);
  return api.mlirIntegerTypeGet(context, element.bits);
}

void identifyElement(const CApi &api, MlirType type, TensorType &result) {
  MlirContext context = api.mlirTypeGetContext(type);
  for (const ElementType &element : kElementTypes)
    if (getElementType(api, context, element).ptr == type.ptr) {
      result.element = &element;
      result.isSignless = isSignlessSpelling(element.name);
      return;
    }
  // Printing is slow, so it is only for the spellings that the table lacks.
  result.element = findElementType(printType(api, type));
}

} // namespace

MlirType getTensorType(const CApi &api, MlirContext context, const Dims &shape,
                       const ElementType &element) {
  MlirType type = getElementType(api, context, element);
  if (!type.ptr)
    return {};
  return api.mlirRankedTensorTypeGet(static_cast<intptr_t>(shape.size()),
                                     shape.data(), type, {});
}

std::optional<TensorType> describeType(const CApi &api, MlirType type) {
  if (!api.mlirTypeIsAShaped(type) || !api.mlirShapedTypeHasStaticShape(type) ||
      (api.mlirTypeIsAVector(type) && api.mlirVectorTypeIsScalable(type)))
    return std::nullopt;
  Dims shape(api.mlirShapedTypeGetRank(type));
  for (size_t i = 0; i < shape.size(); ++i)
    shape[i] = api.mlirShapedTypeGetDimSize(type, static_cast<intptr_t>(i));
  TensorType result = {std::move(shape)};
  identifyElement(api, api.mlirShapedTypeGetElementType(type), result);
  return result;
}

bool isSignlessSpelling(std::string_view element) {
  return element.substr(0, 1) == "i" && element != "index";
}

bool isCompatible(const Dims &shape, const ElementType &element,
                  const TensorType &type) {
  const ElementType *expected = type.element;
  if (!expected)
    return false;
  const bool isBoolAsByte = element.kind == Kind::Bool &&
                            expected->isInteger() && expected->bits == 8;
  const bool isUnsignedAsSignless =
      type.isSignless && element.kind == Kind::Unsigned &&
      expected->kind == Kind::Signed && element.bits == expected->bits;
  if (&element != expected && !isBoolAsByte && !isUnsignedAsSignless)
    return false;
  auto squeeze = [](Dims dims) {
    dims.erase(std::remove(dims.begin(), dims.end(), 1), dims.end());
    return dims;
  };
  return shape == type.shape || squeeze(shape) == squeeze(type.shape);
}

std::string printType(const CApi &api, MlirType type) {
  return printToString(api.mlirTypePrint, type);
}

std::string printAttribute(const CApi &api, MlirAttribute attribute) {
  return printToString(api.mlirAttributePrint, attribute);
}

void writeBytecode(const CApi &api, MlirOperation op,
                   const std::function<void(std::string_view)> &sink) {
  streamToSink(api.mlirOperationWriteBytecode, op, sink);
}

MlirModule parseModule(const CApi &api, MlirContext context,
                       std::string_view source) {
  MlirDiagnosticHandlerID handler = api.mlirContextAttachDiagnosticHandler(
      context, [](MlirDiagnostic, void *) { return MlirLogicalResult{1}; },
      nullptr, nullptr);
  MlirModule module = api.mlirModuleCreateParse(context, wrap(source));
  api.mlirContextDetachDiagnosticHandler(context, handler);
  return module;
}

void appendGlobals(
    const CApi &api, MlirContext context, MlirModule module,
    const std::vector<std::pair<std::string, MlirAttribute>> &globals) {
  auto makeNamedAttribute = [&](std::string_view name,
                                MlirAttribute value = {}) {
    return MlirNamedAttribute{api.mlirIdentifierGet(context, wrap(name)),
                              value};
  };
  std::array<MlirNamedAttribute, 4> attributes = {
      makeNamedAttribute("sym_name"),
      makeNamedAttribute("sym_visibility",
                         api.mlirStringAttrGet(context, wrap("public"))),
      makeNamedAttribute("type"), makeNamedAttribute("value")};
  MlirBlock body = api.mlirModuleGetBody(module);
  MlirLocation location = api.mlirLocationUnknownGet(context);
  for (const auto &[name, value] : globals) {
    attributes[0].attribute = api.mlirStringAttrGet(context, wrap(name));
    attributes[2].attribute =
        api.mlirTypeAttrGet(api.mlirAttributeGetType(value));
    attributes[3].attribute = value;
    MlirOperationState state =
        api.mlirOperationStateGet(wrap("ml_program.global"), location);
    api.mlirOperationStateAddAttributes(&state, attributes.size(),
                                        attributes.data());
    api.mlirBlockAppendOwnedOperation(body, api.mlirOperationCreate(&state));
  }
}

} // namespace mlir_weights
