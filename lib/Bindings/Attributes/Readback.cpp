#include "Attributes/Readback.h"

#include "Hosts/Discovery.h"
#include "mlir-weights/Mlir/ResourceKey.h"

#include <cstring>
#include <stdexcept>

namespace mlir_weights {
namespace {

class ObjectMemory final : public Memory {
public:
  explicit ObjectMemory(nb::handle object) : object(nb::borrow(object)) {}

private:
  NeedsGil<nb::object> object;
};

/// Holds a context for bytes that it owns, and lists them in its registry.
class ContextMemory final : public Memory {
public:
  ContextMemory(const Context &context, const char *data, int64_t size)
      : object(context.object),
        ranges(context.host.getRegistry(context).viewedRanges),
        entry(ranges.emplace(data, size)) {}

  ~ContextMemory() override {
    withGil(
        [](void *memory) {
          auto &self = *static_cast<ContextMemory *>(memory);
          self.ranges.erase(self.entry);
        },
        this);
  }

private:
  NeedsGil<nb::object> object;
  ResourceRegistry::ViewedRanges &ranges;
  ResourceRegistry::ViewedRanges::iterator entry;
};

} // namespace

void retainContext(const Context &context, Tensor &tensor) {
  if (!tensor.memory)
    tensor.memory = std::make_shared<ContextMemory>(context, tensor.data,
                                                    tensor.getExtent().second);
}

Tensor viewBlob(const std::optional<StoredBlob> &blob, const TensorType &type,
                const std::string &name) {
  auto describe = [&] { return "the resource " + getRepr(toText(name)); };
  if (!blob)
    throw std::invalid_argument(describe() + " has no data. Give it some with "
                                             "attach() or load(weights=).");
  Tensor tensor;
  tensor.relabel(*type.element, type.shape);
  if (blob->size != tensor.getByteCount())
    throw std::invalid_argument(
        describe() + " has " + std::to_string(blob->size) +
        " bytes, but its type " + formatType(tensor.shape, *tensor.type) +
        " needs " + std::to_string(tensor.getByteCount()) +
        ". Replace it with attach().");
  tensor.data = const_cast<char *>(blob->data);
  tensor.memory = blob->memory;
  tensor.readOnly = true;
  return tensor;
}

Tensor viewDense(const Context &context, const Ref &attribute,
                 const TensorType &type) {
  const bool isEmpty = countElements(type.shape, *type.element) == 0;
  Tensor tensor = isEmpty ? Tensor::allocate(getByteType(), {0})
                          : context.host.readDense(context, attribute, type);
  tensor.relabel(*type.element, type.shape);
  tensor.readOnly = true;
  const bool isSplat = !isEmpty && context.host.isSplat(attribute);
  if (isSplat)
    tensor.strides.assign(tensor.shape.size(), 0);
  // A true splat may be stored as 0xFF, and leaving a transient scope frees the
  // attributes that were made in it. Both need a copy.
  const bool isBitSplat = isSplat && type.element->bits == 1;
  if (isBitSplat || (!tensor.memory && context.host.isTransient(context))) {
    Tensor copy = Tensor::allocate(getByteType(), {tensor.getExtent().second});
    std::memcpy(copy.data, tensor.data, copy.getByteCount());
    tensor.data = copy.data;
    tensor.memory = copy.memory;
  }
  if (isBitSplat) {
    *tensor.data &= 1;
    tensor.packed = false;
  }
  return tensor;
}

std::vector<Resource *> findResources(const Context &context,
                                      const std::vector<Ref> &attributes) {
  ResourceRegistry &registry = context.host.getRegistry(context);
  std::vector<Resource *> resources;
  resources.reserve(attributes.size());
  std::vector<Ref> unknown;
  for (const Ref &attribute : attributes)
    if (!resources.emplace_back(registry.findByAttribute({attribute.pointer})))
      unknown.push_back(attribute);
  if (unknown.empty() || !registry.hasResources())
    return resources;

  ResourceRegistry::KeyReader readKeys =
      [&](const std::vector<MlirAttribute> &handles) {
        std::vector<Ref> refs(handles.size());
        for (size_t i = 0; i < handles.size(); ++i)
          refs[i].pointer = handles[i].ptr;
        return context.host.getKeys(context, refs);
      };
  std::vector<std::string> keys = context.host.getKeys(context, unknown);
  auto key = keys.begin();
  for (Resource *&resource : resources)
    if (!resource)
      resource = registry.findByKey(*key++, readKeys);
  return resources;
}

std::optional<StoredBlob> readBlob(const Context &context, const Ref &attribute,
                                   const Resource *resource) {
  if (resource) {
    if (!resource->data)
      return std::nullopt;
    StoredBlob blob = {resource->data, resource->size, resource->alignment,
                       resource->memory};
    if (!blob.memory)
      blob.memory =
          std::make_shared<ContextMemory>(context, blob.data, blob.size);
    return blob;
  }
  // The C API has no getter for a blob, but the bytecode writer passes its
  // address to the callback.
  auto blobs =
      readAllBlobs(context, context.host.createCarrier(context, attribute));
  for (auto &[key, blob] : blobs)
    if (blobs.size() == 1 ||
        key == context.host.getKeys(context, {attribute})[0])
      return std::move(blob);
  return std::nullopt;
}

std::vector<std::pair<std::string, std::optional<StoredBlob>>>
readAllBlobs(const Context &context, nb::handle op) {
  BytecodeScanner scanner;
  std::unordered_map<const char *, nb::object> copies;
  context.host.writeBytecode(op, [&](std::string_view piece, nb::handle owner) {
    if (owner)
      copies[piece.data()] = nb::borrow(owner);
    scanner.feed(piece, [](std::string_view) {});
  });

  std::vector<std::pair<std::string, std::optional<StoredBlob>>> result;
  for (Blob &blob : scanner.finish()) {
    auto &stored =
        result.emplace_back(std::move(blob.key), std::nullopt).second;
    if (!blob.data)
      continue;
    const char *data = blob.data->data();
    const auto size = static_cast<int64_t>(blob.data->size());
    std::shared_ptr<Memory> memory;
    if (auto copy = copies.find(data); copy != copies.end())
      memory = std::make_shared<ObjectMemory>(copy->second);
    else
      memory = std::make_shared<ContextMemory>(context, data, size);
    stored = {data, size, static_cast<int64_t>(blob.alignment),
              std::move(memory)};
  }
  return result;
}

TensorType requireTensorType(const Host &host, const Ref &type) {
  std::optional<TensorType> found = host.describe(type);
  if (!found)
    throw std::invalid_argument(
        "the type " + host.printType(type) +
        " is not a shaped type with a static shape, such as tensor<2x3xbf16>");
  if (!found->element)
    throwTypeError("the element type of " + host.printType(type) +
                   " is not supported: no array can hold it");
  return std::move(*found);
}

Tensor viewAttribute(nb::handle object) {
  Context context = getContext(object);
  Host &host = context.host;
  nb::object concrete =
      isInstance(object, host.resourceClass)
          ? nb::borrow(object)
          : getCallback(Callback::DowncastAttribute)(host.ir, object);
  bool isResource = isInstance(concrete, host.resourceClass);
  if (!isResource && !isInstance(concrete, host.denseClass))
    throwTypeError("expected a dense<> or dense_resource<> attribute, got " +
                   getTypeName(concrete));
  const Ref attribute = Ref::fromObject(concrete);
  TensorType type = requireTensorType(host, host.getAttributeType(attribute));
  if (!isResource) {
    Tensor tensor = viewDense(context, attribute, type);
    retainContext(context, tensor);
    return tensor;
  }
  const Resource *resource = findResources(context, {attribute})[0];
  return viewBlob(readBlob(context, attribute, resource), type,
                  resource ? resource->name
                           : decodeName(host.getKeys(context, {attribute})[0]));
}

} // namespace mlir_weights
