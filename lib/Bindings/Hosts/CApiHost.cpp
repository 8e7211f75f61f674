// A host reached through its exported C API.

#include "Hosts/Host.h"

#include <stdexcept>

namespace mlir_weights {
namespace {

class CApiHost final : public Host {
public:
  CApiHost(nb::handle ir, std::string package, std::unique_ptr<CApi> api)
      : Host(ir, std::move(package)), api(*api) {}

  const CApi *getCApi() const override { return &api; }

  bool isTransient(const Context &context) const override {
    return api.mlirContextIsInTransientScope &&
           api.mlirContextIsInTransientScope(context.handle);
  }

  std::optional<TensorType> describe(const Ref &type) const override {
    return describeType(api, {type.pointer});
  }

  Ref getAttributeType(const Ref &attribute) const override {
    return {api.mlirAttributeGetType({attribute.pointer}).ptr};
  }

  Ref makeResource(const Context &context, TypeChoice type,
                   const std::string &key, Resource &resource,
                   bool isMutable) override {
    auto release = [](Resource *unused) { unused->release(); };
    std::unique_ptr<Resource, decltype(release)> pending(&resource, release);
    MlirType resolved = resolveType(context, type);
    return {api.mlirUnmanagedDenseResourceElementsAttrGet(
                   resolved, wrap(key), const_cast<char *>(resource.data),
                   resource.size, resource.alignment, isMutable,
                   [](void *self, const void *, size_t, size_t) {
                     static_cast<Resource *>(self)->release();
                   },
                   pending.release())
                .ptr};
  }

  Ref makeDense(const Context &context, TypeChoice type,
                std::string_view bytes) override {
    return {api.mlirDenseElementsAttrRawBufferGet(resolveType(context, type),
                                                  bytes.size(), bytes.data())
                .ptr};
  }

  Tensor readDense(const Context &context, const Ref &attribute,
                   const TensorType &type) override {
    Tensor stored;
    stored.data = static_cast<char *>(const_cast<void *>(
        api.mlirDenseElementsAttrGetRawData({attribute.pointer})));
    stored.packed = type.element->bits == 1 && packsBits(context);
    return stored;
  }

  bool isSplat(const Ref &dense) const override {
    return api.mlirDenseElementsAttrIsSplat({dense.pointer});
  }

  std::string printAttribute(const Ref &attribute) const override {
    return mlir_weights::printAttribute(api, {attribute.pointer});
  }

  std::string printType(const Ref &type) const override {
    return mlir_weights::printType(api, {type.pointer});
  }

  std::string printArray(const Context &context,
                         const std::vector<Ref> &elements) override {
    std::vector<MlirAttribute> handles;
    handles.reserve(elements.size());
    for (const Ref &element : elements)
      handles.push_back({element.pointer});
    return printAttribute(
        {api.mlirArrayAttrGet(context.handle, handles.size(), handles.data())
             .ptr});
  }

  std::vector<Ref> parseArray(const Context &context,
                              const std::string &text) override {
    MlirAttribute array = api.mlirAttributeParseGet(context.handle, wrap(text));
    if (!array.ptr)
      throw std::invalid_argument(package + " cannot parse " + text);
    std::vector<Ref> elements(api.mlirArrayAttrGetNumElements(array));
    for (size_t i = 0; i < elements.size(); ++i)
      elements[i].pointer = api.mlirArrayAttrGetElement(array, i).ptr;
    return elements;
  }

  void writeBytecode(nb::handle op, const PieceSink &sink) const override {
    mlir_weights::writeBytecode(
        api, getHandle<MlirOperation>(op),
        [&](std::string_view piece) { sink(piece, {}); });
  }

  ModuleScan<Ref> scanModule(nb::handle op,
                             const ScanOptions &options) override {
    ModuleScan<void *> scan =
        mlir_weights::scanModule(api, getHandle<MlirOperation>(op), options);
    auto convertUses = [](const auto &uses) {
      std::vector<ModuleScan<Ref>::Use> result;
      result.reserve(uses.size());
      for (const auto &use : uses)
        result.push_back({{use.operation}, {use.name}, {use.attribute}});
      return result;
    };
    auto convertAttributes = [](const std::vector<void *> &pointers) {
      std::vector<Ref> result(pointers.size());
      for (size_t i = 0; i < pointers.size(); ++i)
        result[i].pointer = pointers[i];
      return result;
    };
    return {convertUses(scan.directUses),  convertUses(scan.nestedUses),
            convertUses(scan.constants),   convertUses(scan.symbolUses),
            convertUses(scan.metadata),    convertAttributes(scan.resources),
            convertAttributes(scan.opaque)};
  }

  void setAttribute(const Ref &op, const Ref &name,
                    const Ref &attribute) override {
    api.mlirOperationSetAttributeByName({op.pointer},
                                        api.mlirIdentifierStr({name.pointer}),
                                        {attribute.pointer});
  }

  void appendGlobals(const Context &context, nb::handle module,
                     const nb::dict &values) override {
    std::vector<std::pair<std::string, MlirAttribute>> globals;
    globals.reserve(values.size());
    for (auto [name, value] : values)
      globals.emplace_back(fromText(name), getHandle<MlirAttribute>(value));
    mlir_weights::appendGlobals(api, context.handle,
                                getHandle<MlirModule>(module), globals);
  }

private:
  MlirType resolveType(const Context &context, TypeChoice type) const {
    if (type.given.pointer)
      return {type.given.pointer};
    MlirType made =
        getTensorType(api, context.handle, type.shape, type.element);
    if (!made.ptr)
      throwTypeError(package + " does not export the type " +
                     type.element.name);
    return made;
  }

  const CApi api;
};

} // namespace

std::unique_ptr<Host> makeCApiHost(nb::handle ir, std::string package,
                                   std::unique_ptr<CApi> api) {
  return std::make_unique<CApiHost>(ir, std::move(package), std::move(api));
}

} // namespace mlir_weights
