#include "Hosts/Host.h"

#include "mlir-weights/Mlir/ResourceKey.h"
#include "mlir-weights/Mlir/TextScanner.h"

namespace mlir_weights {
namespace {

nb::handle leakAttribute(nb::handle ir, const char *name) {
  return nb::getattr(ir, name).release();
}

} // namespace

Factory::Factory(const nb::object &type)
    : function(leakAttribute(type, "_CAPICreate")),
      className(getStr(type.attr("__name__"))) {}

nb::object Factory::create(const Context &context, void *pointer) {
  if (capsuleName.empty()) {
    // Such as "iree.compiler.ir.Context._CAPIPtr".
    nb::object sample = context.object.attr("_CAPIPtr");
    std::string name = PyCapsule_GetName(sample.ptr());
    capsuleName =
        name.substr(0, name.rfind("Context.")) + className + "._CAPIPtr";
  }
  return callWith(function, stealOrThrow(PyCapsule_New(
                                pointer, capsuleName.c_str(), nullptr)));
}

Host::Host(nb::handle ir, std::string package)
    : ir(ir.inc_ref()),
      // The public class is a subclass, and some contexts are of its base.
      contextClass(getCallback(Callback::GetContextClass)(ir).release()),
      typeClass(leakAttribute(ir, "Type")),
      attributeClass(leakAttribute(ir, "Attribute")),
      denseClass(leakAttribute(ir, "DenseElementsAttr")),
      resourceClass(leakAttribute(ir, "DenseResourceElementsAttr")),
      moduleClass(leakAttribute(ir, "Module")),
      operationClass(leakAttribute(ir, "_OperationBase")),
      package(std::move(package)), attributes(ir.attr("Attribute")),
      types(ir.attr("Type")), operations(ir.attr("Operation")),
      modules(ir.attr("Module")) {}

nb::object Host::toPython(const Context &context, const Ref &attribute,
                          nb::handle attributeType) {
  nb::object object = attribute.object
                          ? attribute.object
                          : attributes.create(context, attribute.pointer);
  return isInstance(object, attributeType) ? object
                                           : callWith(attributeType, object);
}

void Host::requireType(const ElementType &element) {
  bool &cached = hasType[element.index()];
  cached = cached || !element.floatClass ||
           nb::hasattr(ir, (std::string(element.floatClass) + "Type").c_str());
  if (!cached)
    throwTypeError(package + " has no type " + element.name +
                   ". Use a newer MLIR, or convert with dtype=.");
}

bool Host::packsBits(const Context &context) {
  if (!packs) {
    // Two bytes are 16 packed bits, and too many or too few otherwise.
    const Dims shape = {16};
    packs = makeDense(context, {{}, shape, *findElementType("i1")}, "\1\2")
                .pointer != nullptr;
  }
  return *packs;
}

ResourceRegistry &Host::getRegistry(const Context &context) {
  if (ResourceRegistry *cached = ResourceRegistry::find(context.handle))
    return *cached;
  Resource &sentinel = ResourceRegistry::open(context.handle);
  const Dims shape = {1};
  // The sentinel's key needs quotes, so it serves as the probe for them too.
  Ref attribute = makeResource(context, {{}, shape, getByteType()},
                               "mlir-weights sentinel", sentinel, false);
  quotes = printAttribute(attribute).find('"') != std::string::npos;
  return *sentinel.registry;
}

std::vector<std::string> Host::getKeys(const Context &context,
                                       const std::vector<Ref> &resources) {
  std::vector<std::string> keys;
  keys.reserve(resources.size());
  if (resources.empty())
    return keys;
  // Starting MLIR's printer costs far more than printing one attribute.
  std::string text = printArray(context, resources);
  std::vector<std::string_view> tokens = scanText(text).keyTokens;
  if (tokens.size() == resources.size() || resources.size() == 1) {
    for (size_t i = 0; i < resources.size(); ++i)
      keys.push_back(unquoteKey(tokens.at(i)));
    return keys;
  }
  // The encoding of a type names a resource too.
  for (const Ref &resource : resources)
    keys.push_back(getKeys(context, {resource})[0]);
  return keys;
}

void Host::registerAttribute(const Context &context, ResourceRegistry &registry,
                             Resource &resource, const Ref &attribute) {
  // Leaving a transient scope frees the attributes that were made in it.
  if (isTransient(context))
    registry.setKey(resource, getKeys(context, {attribute})[0]);
  else
    registry.setAttribute(resource, {attribute.pointer});
}

nb::object Host::createCarrier(const Context &context, const Ref &attribute) {
  return getCallback(Callback::CreateCarrier)(
      ir, context.object, toPython(context, attribute, attributeClass));
}

} // namespace mlir_weights
