#include "Attributes/ResourceIndex.h"

#include "Attributes/Attributes.h"
#include "Hosts/Discovery.h"
#include "mlir-weights/Mlir/ResourceKey.h"

namespace mlir_weights {

ResourceIndex::ResourceIndex(nb::handle op, const ScanOptions &options,
                             const BlobTable *table)
    : context(getContext(op)), scan(context.host.scanModule(op, options)),
      table(table) {
  // `byPointer` points into `attributes`, which therefore must not grow again.
  attributes.reserve(scan.resources.size());
  byPointer.reserve(scan.resources.size());
  std::vector<Ref> distinct;
  distinct.reserve(scan.resources.size());
  for (const Ref &resource : scan.resources)
    if (Attribute *&entry = byPointer[resource.pointer]; !entry) {
      entry = &attributes.emplace_back(Attribute{resource});
      distinct.push_back(resource);
    }
  scan.resources = std::move(distinct);

  if (table) {
    getKeys();
    for (size_t i = 0; i < attributes.size(); ++i)
      attributes[i].placeholder = table->findPlaceholder(keys[i]);
  } else if (!attributes.empty()) {
    std::vector<Resource *> resources = findResources(context, scan.resources);
    for (size_t i = 0; i < attributes.size(); ++i)
      attributes[i].resource = resources[i];
  }
}

ResourceIndex::Attribute *ResourceIndex::findAttribute(void *pointer) {
  auto found = byPointer.find(pointer);
  return found == byPointer.end() ? nullptr : found->second;
}

const std::vector<std::string> &ResourceIndex::getKeys() {
  if (keys.empty())
    keys = context.host.getKeys(context, scan.resources);
  return keys;
}

nb::list ResourceIndex::assignNames(const nb::dict &keyNames) {
  // Attributes form one weight if both their name and their blob identity are
  // equal.
  std::vector<const void *> identities;
  std::pmr::unordered_multimap<std::string_view, size_t> byName(&arena);
  std::vector<size_t> colliding;
  weights.reserve(attributes.size()); // `byName` points into it.
  byName.reserve(attributes.size());
  for (size_t i = 0; i < attributes.size(); ++i) {
    Attribute &attribute = attributes[i];
    std::string name;
    const void *identity = nullptr;
    if (const Resource *resource = attribute.resource) {
      name = resource->name;
      identity =
          resource->data ? static_cast<const void *>(resource->data) : resource;
    } else {
      const std::string &key =
          attribute.placeholder ? attribute.placeholder->key : getKeys()[i];
      PyObject *recorded =
          keyNames.size() == 0
              ? nullptr
              : PyDict_GetItem(keyNames.ptr(), toText(key).ptr());
      name = recorded ? fromText(recorded) : decodeName(key);
      identity = recorded ? keyNames.ptr() : nullptr;
    }

    attribute.weight = weights.size();
    auto [begin, end] = byName.equal_range(name);
    for (auto it = begin; it != end; ++it)
      if (identities[it->second] == identity)
        attribute.weight = it->second;
    if (attribute.weight != weights.size()) {
      Weight &weight = weights[attribute.weight];
      weight.last = weight.last->next = &attribute;
      continue;
    }
    // Bounds the search for a name that is repeated thousands of times.
    constexpr ptrdiff_t kMaxCandidates = 16;
    if (begin != end)
      colliding.push_back(weights.size());
    weights.push_back({std::move(name), &attribute, &attribute});
    identities.push_back(identity);
    if (std::distance(begin, end) < kMaxCandidates)
      byName.emplace(weights.back().name, attribute.weight);
  }
  if (!colliding.empty())
    resolveCollisions(colliding, keyNames);
  for (const Weight &weight : weights)
    names.append(toText(weight.name));
  return names;
}

/// A weight named by the module's metadata or by its own key keeps the name.
/// The others are renamed after their keys, for the life of the context.
void ResourceIndex::resolveCollisions(const std::vector<size_t> &colliding,
                                      const nb::dict &keyNames) {
  auto getKey = [&](const Weight &weight) -> const std::string & {
    const Attribute &first = *weight.first;
    return first.placeholder ? first.placeholder->key
                             : getKeys()[&first - attributes.data()];
  };
  auto getPriority = [&](const Weight &weight) {
    if (keyNames.contains(toText(getKey(weight))))
      return 2;
    return decodeName(getKey(weight)) == weight.name ? 1 : 0;
  };
  std::unordered_map<std::string, Weight *> owners;
  for (Weight &weight : weights)
    owners.emplace(weight.name, &weight);
  for (size_t index : colliding)
    if (Weight *&owner = owners[weights[index].name];
        getPriority(weights[index]) > getPriority(*owner))
      owner = &weights[index];
  for (Weight &weight : weights) {
    if (owners[weight.name] == &weight)
      continue;
    weight.name = decodeName(getKey(weight));
    while (!owners.emplace(weight.name, &weight).second)
      weight.name += "_1";
    for (Attribute *each = weight.first; each; each = each->next)
      if (each->resource)
        each->resource->name = weight.name;
  }
}

std::optional<StoredBlob> ResourceIndex::getBlob(size_t weight) {
  const Attribute &first = *weights.at(weight).first;
  std::optional<StoredBlob> blob =
      first.placeholder ? first.placeholder->blob
                        : readBlob(context, first.ref, first.resource);
  if (blob && blob->memory)
    blob->memory->check();
  return blob;
}

const std::optional<TensorType> &ResourceIndex::describe(const Ref &type) {
  auto found = descriptions.find(type.pointer);
  if (found == descriptions.end())
    found =
        descriptions.emplace(type.pointer, context.host.describe(type)).first;
  return found->second;
}

const TensorType &ResourceIndex::requireType(const Ref &type) {
  const std::optional<TensorType> &description = describe(type);
  if (description && description->element)
    return *description;
  requireTensorType(context.host, type);
  throw std::logic_error("an unsupported type was accepted");
}

std::vector<Ref> ResourceIndex::getTypes(const Weight &weight) const {
  std::vector<Ref> types;
  for (const Attribute *each = weight.first; each; each = each->next)
    types.push_back(context.host.getAttributeType(each->ref));
  return types;
}

bool ResourceIndex::stageArray(size_t weight, nb::handle array,
                               nb::handle label, int64_t alignment) {
  Input input = importArray(array, label, Copy::IfNeeded);
  const Tensor &tensor = input.tensor;
  bool matchesAny = false;
  for (const Attribute *each = weights.at(weight).first; each;
       each = each->next) {
    const std::optional<TensorType> &type =
        describe(context.host.getAttributeType(each->ref));
    if (!type || !type->element ||
        countElements(type->shape, *type->element) * type->element->size() !=
            tensor.getByteCount())
      return false;
    matchesAny = matchesAny || isCompatible(tensor.shape, *tensor.type, *type);
  }
  if (matchesAny)
    staged.push_back({weight, std::move(input), alignment});
  return matchesAny;
}

std::vector<Ref> ResourceIndex::createResource(Input &input, nb::handle name,
                                               const std::vector<Ref> &types,
                                               int64_t alignment) {
  for (const Ref &type : types)
    alignment = std::max(alignment, requireType(type).element->alignment());
  const bool isEmpty = input.tensor.getElementCount() == 0;
  std::vector<Ref> result = {bindArray(context, input, name, types.at(0),
                                       requireType(types[0]), alignment)};
  for (size_t i = 1; i < types.size(); ++i) {
    if (isEmpty) {
      Input empty = {Tensor::allocate(getByteType(), {0}), {}, {}};
      result.push_back(bindArray(context, empty, name, types[i],
                                 requireType(types[i]), alignment));
    } else if (auto blob = readBlob(context, result[0],
                                    findResources(context, {result[0]})[0])) {
      result.push_back(bindBlob(context, types[i], fromText(name), *blob));
    }
  }
  if (!isEmpty) {
    created.insert(created.end(), result.begin(), result.end());
    createdNames.resize(created.size(), nb::borrow(name));
  }
  return result;
}

std::vector<Ref> ResourceIndex::declare(const std::string &name,
                                        const std::vector<Ref> &types) {
  std::vector<Ref> result = declareResource(context, types, name);
  created.push_back(result.at(0));
  createdNames.push_back(toText(name));
  return result;
}

void ResourceIndex::setReplacements(const Weight &weight,
                                    std::vector<Ref> replacements) {
  auto replacement = replacements.begin();
  for (Attribute *each = weight.first; each; each = each->next)
    each->replacement = std::move(*replacement++);
}

void ResourceIndex::bindStaged() {
  for (; !staged.empty(); staged.pop_front()) {
    StagedArray &array = staged.front();
    const Weight &weight = weights[array.weight];
    array.input.tensor.check(); // Python has run since it was staged.
    setReplacements(weight, createResource(array.input, names[array.weight],
                                           getTypes(weight), array.alignment));
  }
  for (size_t i = 0; table && i < weights.size(); ++i) {
    const Weight &weight = weights[i];
    const BlobTable::Entry *entry = weight.first->placeholder;
    if (!entry || weight.first->replacement.pointer)
      continue;
    if (!entry->blob) {
      setReplacements(weight, declare(weight.name, getTypes(weight)));
      continue;
    }
    for (Attribute *each = weight.first; each; each = each->next) {
      each->replacement =
          bindBlob(context, context.host.getAttributeType(each->ref),
                   weight.name, *entry->blob);
      created.push_back(each->replacement);
      createdNames.push_back(names[i]);
    }
  }
}

void ResourceIndex::applyReplacements(bool isUndo) {
  for (const auto &use : scan.directUses)
    if (const Ref &replacement =
            findAttribute(use.attribute.pointer)->replacement;
        replacement.pointer)
      context.host.setAttribute(use.operation, use.name,
                                isUndo ? use.attribute : replacement);
}

nb::dict ResourceIndex::getKeyNames() {
  nb::dict result;
  for (size_t i = 0; i < attributes.size(); ++i)
    if (!attributes[i].replacement.pointer &&
        decodeName(getKeys()[i]) != weights[attributes[i].weight].name)
      result[toText(keys[i])] = names[attributes[i].weight];
  std::vector<std::string> createdKeys = context.host.getKeys(context, created);
  for (size_t i = 0; i < created.size(); ++i)
    if (decodeName(createdKeys[i]) != fromText(createdNames[i]))
      result[toText(createdKeys[i])] = createdNames[i];
  return result;
}

} // namespace mlir_weights
