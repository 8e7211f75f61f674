#include "Attributes/Attributes.h"

#include "Arrays/Numpy.h"
#include "Attributes/Readback.h"
#include "Hosts/Discovery.h"
#include "mlir-weights/Core/Copy.h"
#include "mlir-weights/Mlir/ResourceKey.h"

#include <deque>
#include <memory_resource>
#include <stdexcept>

namespace mlir_weights {
namespace {

constexpr int64_t kMaxAlignment = int64_t{2} << 20;
constexpr int64_t kLargeDense = int64_t{4} << 20;

void checkName(nb::handle name) {
  if (!nb::isinstance<nb::str>(name))
    throwTypeError("a resource's name must be a str, got " + getRepr(name));
  if (PyUnicode_GetLength(name.ptr()) == 0)
    throw std::invalid_argument("a resource's name is empty. Give it one.");
}

int64_t parseAlignment(nb::handle alignment) {
  int64_t value = 1;
  if (!alignment.is_none() &&
      (PyBool_Check(alignment.ptr()) || !PyIndex_Check(alignment.ptr()) ||
       !nb::try_cast(alignment, value) || value < 1 || value > kMaxAlignment ||
       (value & (value - 1))))
    throw std::invalid_argument("alignment= must be a power of two up to " +
                                std::to_string(kMaxAlignment) + ", got " +
                                getRepr(alignment));
  return value;
}

const ElementType *parseOptionalDtype(nb::handle dtype) {
  return dtype.is_none() ? nullptr : &parseDtype(dtype);
}

/// The options for creating an attribute from one array.
struct AttributeSpec {
  nb::handle name;
  /// The type of the values once they are converted.
  const ElementType *values;
  Copy copy = Copy::IfNeeded;
  Overflow overflow = Overflow::Raise;
  int64_t alignment = 1;
  /// From `type=`: the type that the converted bytes are reinterpreted as.
  std::optional<TensorType> explicitType = std::nullopt;
};

void checkExplicitType(const Tensor &tensor, const AttributeSpec &spec,
                       const TensorType &explicitType) {
  const ElementType &from = *spec.values;
  const ElementType &to = *explicitType.element;
  auto throwError = [&](const std::string &reason) {
    throw std::invalid_argument("cannot label " + describeName(spec.name) +
                                " (" + formatType(tensor.shape, from) +
                                ") as " + formatType(explicitType.shape, to) +
                                ": " + reason);
  };
  bool isIntegerStorage = from.isInteger() && from.bits == to.bits &&
                          (to.isInteger() || to.is("bf16"));
  bool isBoolAsByte = from.kind == Kind::Bool && to.isInteger() && to.bits == 8;
  if (&from != &to && !isIntegerStorage && !isBoolAsByte &&
      &from != &getByteType())
    throwError(std::string("type= only relabels. Pass dtype=\"") + to.name +
               "\" to convert the values.");
  int64_t actualCount = tensor.getElementCount();
  int64_t expectedCount = countElements(explicitType.shape, to);
  if (actualCount * from.size() != expectedCount * to.size())
    throwError("it has " + std::to_string(actualCount) + " elements (" +
               std::to_string(actualCount * from.size()) +
               " bytes), and the type has " + std::to_string(expectedCount) +
               " (" + std::to_string(expectedCount * to.size()) +
               " bytes). Pass a type of the same size.");
}

AttributeSpec makeSpec(const Context &context, const Tensor &tensor,
                       AttributeSpec spec, const Ref &type) {
  if (!spec.values)
    spec.values = tensor.type;
  countElements(tensor.shape, *spec.values);
  if (!type.pointer) {
    context.host.requireType(*spec.values);
  } else {
    TensorType explicitType = requireTensorType(context.host, type);
    checkExplicitType(tensor, spec, explicitType);
    spec.explicitType = std::move(explicitType);
  }
  // Raise `alignment` to the element alignment: MLIR reads elements in place.
  const ElementType *stored =
      spec.explicitType ? spec.explicitType->element : spec.values;
  spec.alignment = std::max(spec.alignment, stored->alignment());
  return spec;
}

/// Returns whether a copy `reason` is set. Throws if `spec` forbids a copy.
bool mustCopy(const AttributeSpec &spec, const std::string &reason) {
  if (!reason.empty() && spec.copy == Copy::Never)
    throw std::invalid_argument("cannot view " + describeName(spec.name) +
                                " without a copy: " + reason +
                                ". Pass copy=None to allow one.");
  return !reason.empty();
}

bool needsCopy(const Tensor &tensor, const AttributeSpec &spec) {
  if (tensor.getElementCount() == 0)
    return true; // An empty copy is free, and `data` may be invalid.
  if (tensor.type != spec.values)
    return mustCopy(spec, std::string("it must be converted from ") +
                              tensor.type->name + " to " + spec.values->name);
  return mustCopy(spec, getCopyReason(tensor, spec.alignment));
}

/// Returns the tensor in MLIR's layout. It may move from `input.tensor`.
/// `owningContext` is the context that will borrow it, or null if MLIR will
/// copy it.
Tensor prepareTensor(Input &input, const AttributeSpec &spec,
                     const Context *owningContext) {
  auto copy = [&](const Tensor &source, const ElementType &type) {
    ConversionOptions options = {spec.overflow, spec.name, spec.alignment};
    return owningContext ? convertForBlob(*owningContext, source, type, options)
                         : convertTensor(source, type, options);
  };
  // A read-only host copy may be cached by its framework, as in JAX.
  bool isOwnCopy = input.origin && !input.tensor.readOnly;
  bool snapshot = spec.copy == Copy::Always && !isOwnCopy;
  Tensor tensor = needsCopy(input.tensor, spec) || snapshot
                      ? copy(input.tensor, *spec.values)
                      : std::move(input.tensor);
  if (spec.explicitType && (tensor.type != spec.explicitType->element ||
                            tensor.shape != spec.explicitType->shape))
    tensor.relabel(*spec.explicitType->element, spec.explicitType->shape);
  if (tensor.type->isSubByte() &&
      findLargestBits(tensor, 0xFF) >> tensor.type->bits &&
      mustCopy(spec, "its bytes have bits set outside the element's width"))
    return copy(tensor, *tensor.type);
  return tensor;
}

Ref emitDense(const Context &context, const Ref &type, const Tensor &tensor) {
  std::optional<Tensor> packed;
  if (tensor.type->bits == 1 && context.host.packsBits(context))
    packed = packTensor(tensor);
  const Tensor &stored = packed ? *packed : tensor;
  // A packed splat is all ones or all zeros, whatever the number of elements.
  if (packed && tensor.getElementCount() == 1)
    *stored.data = static_cast<char>(-*stored.data);
  // MLIR aborts if it cannot allocate its copy, so a large one is tried first.
  if (stored.getByteCount() >= kLargeDense)
    Tensor::allocate(getByteType(), {stored.getByteCount()});
  Ref attribute = context.host.makeDense(
      context, {type, tensor.shape, *tensor.type},
      {stored.data, static_cast<size_t>(stored.getByteCount())});
  if (!attribute.pointer)
    throw std::invalid_argument(context.host.package +
                                " cannot hold a dense attribute of " +
                                formatType(tensor.shape, *tensor.type));
  return attribute;
}

Ref emitResource(const Context &context, TypeChoice type, Resource resource,
                 bool isMutable) {
  Host &host = context.host;
  ResourceRegistry &registry = host.getRegistry(context);
  std::string key =
      registry.reserveKey(encodeName(resource.name, host.quotesKeys()));
  if (resource.memory)
    resource.memory->pin();
  Resource &added = registry.add(std::move(resource));
  Ref attribute = host.makeResource(context, type, key, added, isMutable);
  host.registerAttribute(context, registry, added, attribute);
  return attribute;
}

Ref emitAttribute(const Context &context, const Ref &type,
                  const AttributeSpec &spec, const Tensor &tensor,
                  bool isMutable) {
  // An empty blob parses from text with alignment 0, which bytecode rejects.
  if (tensor.getElementCount() == 0)
    return emitDense(context, type, tensor);
  if (tensor.type->isSubByte() && tensor.type->bits > 1 &&
      nb::bool_(
          context.object.attr("is_registered_operation")("coreai.constant")))
    throw std::invalid_argument(
        "cannot store " + describeName(spec.name) + " as a resource of " +
        tensor.type->name +
        ": Core AI's runtime reads such a blob as packed bits, whereas MLIR "
        "has a byte for each element. Use dense(), which it reads correctly.");
  return emitResource(context, {type, tensor.shape, *tensor.type},
                      {fromText(spec.name),
                       tensor.data,
                       tensor.getByteCount(),
                       spec.alignment,
                       tensor.memory,
                       {}},
                      isMutable);
}

nb::object emitToPython(const Context &context, const Ref &type,
                        const AttributeSpec &spec, const Tensor &tensor,
                        bool isMutable) {
  Host &host = context.host;
  return host.toPython(
      context, emitAttribute(context, type, spec, tensor, isMutable),
      tensor.getElementCount() == 0 ? host.denseClass : host.resourceClass);
}

/// Tied arrays, which share one blob.
struct Group {
  nb::object name;
  AttributeSpec spec;
  Input input;
  std::vector<nb::object> donations;
  nb::object attribute;
};

struct GroupedArrays {
  std::deque<Group> groups;
  /// Each name, with the index of its group.
  std::vector<std::pair<nb::object, size_t>> entries;
};

/// Checks every array before any is consumed. `items` yields (name, array).
GroupedArrays groupArrays(const Context &context, nb::handle items,
                          const ElementType *dtype, Copy copy,
                          Overflow overflow) {
  GroupedArrays result;
  std::deque<Group> &groups = result.groups;
  std::pmr::monotonic_buffer_resource arena;
  std::pmr::unordered_multimap<const char *, size_t> byAddress(&arena);
  nb::dict byOrigin;
  auto findGroup = [&](const Input &input) -> size_t {
    if (input.origin)
      return nb::cast<size_t>(
          byOrigin.attr("setdefault")(input.origin, groups.size()));
    const Tensor &tensor = input.tensor;
    auto getLayout = [](const Tensor &candidate) {
      return std::tie(candidate.type, candidate.shape, candidate.strides,
                      candidate.swapped, candidate.packed);
    };
    for (auto [it, end] = byAddress.equal_range(tensor.data); it != end; ++it)
      if (getLayout(groups[it->second].input.tensor) == getLayout(tensor))
        return it->second;
    if (tensor.getElementCount() != 0)
      byAddress.emplace(tensor.data, groups.size());
    return groups.size();
  };

  for (nb::handle item : items) {
    auto pair = nb::borrow<nb::tuple>(item);
    nb::object name = nb::borrow(pair[0]);
    checkName(name);
    Input input = importArray(pair[1], name, copy);
    nb::object donation = std::move(input.donation);
    size_t index = findGroup(input);
    result.entries.emplace_back(name, index);
    if (index == groups.size()) {
      bool converts = input.tensor.type->kind == Kind::Float;
      AttributeSpec spec =
          makeSpec(context, input.tensor,
                   {name, converts ? dtype : nullptr, copy, overflow}, {});
      // A download is converted at once, so that only one is in memory.
      if (needsCopy(input.tensor, spec) && input.origin)
        input.tensor = prepareTensor(input, spec, &context);
      groups.push_back({name, std::move(spec), std::move(input), {}, {}});
    }
    if (donation)
      groups[index].donations.push_back(std::move(donation));
  }
  return result;
}

} // namespace

Tensor convertForBlob(const Context &context, const Tensor &tensor,
                      const ElementType &type, ConversionOptions options) {
  options.arena = &context.host.getRegistry(context).copies;
  return convertTensor(tensor, type, options);
}

nb::object buildResource(nb::handle array, nb::handle name,
                         const ResourceOptions &options) {
  checkName(name);
  Context context = chooseContext(options.context, options.type);
  AttributeSpec requested = {name, parseOptionalDtype(options.dtype),
                             options.copy, options.overflow,
                             parseAlignment(options.alignment)};
  Input input = importArray(array, name, options.copy);
  const Ref type = Ref::fromHandle(options.type);
  AttributeSpec spec =
      makeSpec(context, input.tensor, std::move(requested), type);
  Tensor tensor = prepareTensor(input, spec, &context);
  if (options.isMutable && tensor.readOnly)
    throw std::invalid_argument(
        "is_mutable=True lets MLIR write to " + describeName(name) +
        ", which is read-only. Pass a writable array, or copy=True.");
  nb::object attribute =
      emitToPython(context, type, spec, tensor, options.isMutable);
  input.consume();
  return attribute;
}

nb::object buildDense(nb::handle array, nb::handle type, nb::handle dtype,
                      nb::handle context, Overflow overflow) {
  Context targetContext = chooseContext(context, type);
  AttributeSpec requested = {nb::none(), parseOptionalDtype(dtype),
                             Copy::IfNeeded, overflow};
  Input input = importArray(array, nb::none(), Copy::IfNeeded);
  AttributeSpec spec = makeSpec(targetContext, input.tensor,
                                std::move(requested), Ref::fromHandle(type));
  spec.alignment = 1; // MLIR's own copy aligns it.
  nb::object attribute = targetContext.host.toPython(
      targetContext,
      emitDense(targetContext, Ref::fromHandle(type),
                prepareTensor(input, spec, nullptr)),
      targetContext.host.denseClass);
  input.consume();
  return attribute;
}

nb::dict buildResources(nb::handle items, nb::handle dtype, Copy copy,
                        nb::handle context, Overflow overflow) {
  Context targetContext = chooseContext(context, nb::none());
  auto [groups, entries] = groupArrays(
      targetContext, items, parseOptionalDtype(dtype), copy, overflow);

  std::vector<std::pair<nb::object, Tensor>> consumed;
  try {
    for (Group &group : groups) {
      if (needsCopy(group.input.tensor, group.spec)) {
        if (PyErr_CheckSignals() != 0)
          throw nb::python_error();
        // Pinning or copying an earlier array ran Python, so check again.
        group.input.tensor.check();
      }
      Tensor tensor = prepareTensor(group.input, group.spec, &targetContext);
      group.attribute =
          emitToPython(targetContext, {}, group.spec, tensor, false);
      for (const nb::object &donation : group.donations) {
        consumed.emplace_back(donation, tensor);
        donation.attr("consume")();
      }
      group.input = {};
    }
  } catch (const std::exception &) {
    // Store the results in the containers whose sources were consumed.
    for (auto &[donation, tensor] : consumed)
      donation.attr("restore")(tensor);
    throw;
  }
  nb::dict result;
  for (const auto &[name, index] : entries)
    result[name] = groups[index].attribute;
  return result;
}

Ref bindArray(const Context &context, Input &input, nb::handle name,
              const Ref &type, const TensorType &description,
              int64_t alignment) {
  AttributeSpec spec = {name, input.tensor.type};
  spec.alignment = std::max(alignment, description.element->alignment());
  if (input.tensor.type != description.element ||
      input.tensor.shape != description.shape)
    spec.explicitType = description;
  return emitAttribute(context, type, spec,
                       prepareTensor(input, spec, &context), false);
}

Ref bindBlob(const Context &context, const Ref &type, const std::string &name,
             const StoredBlob &blob) {
  Resource resource = {name,           blob.data,   blob.size,
                       blob.alignment, blob.memory, {}};
  if (!blob.data || reinterpret_cast<uintptr_t>(blob.data) % blob.alignment) {
    Tensor copy = convertForBlob(context, blob.toTensor(), getByteType(),
                                 {Overflow::Raise, {}, blob.alignment});
    resource.data = copy.data;
    resource.memory = copy.memory;
  }
  static const Dims kUnused;
  return emitResource(context, {type, kUnused, getByteType()},
                      std::move(resource), false);
}

std::vector<Ref> declareResource(const Context &context,
                                 const std::vector<Ref> &types,
                                 const std::string &name) {
  Host &host = context.host;
  ResourceRegistry &registry = host.getRegistry(context);
  const std::string key =
      quoteKey(registry.reserveKey(encodeName(name, host.quotesKeys())));
  // Only the parser can declare a resource, or give one key several types.
  std::string text;
  for (const Ref &type : types)
    text += (text.empty() ? "[dense_resource<" : ", dense_resource<") + key +
            "> : " + host.printType(type);
  std::vector<Ref> attributes = host.parseArray(context, text + "]");
  Resource &resource = registry.add({name, nullptr, 0, 1, {}, {}});
  for (const Ref &attribute : attributes)
    host.registerAttribute(context, registry, resource, attribute);
  return attributes;
}

} // namespace mlir_weights
