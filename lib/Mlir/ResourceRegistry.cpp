#include "mlir-weights/Mlir/ResourceRegistry.h"

#include "mlir-weights/Core/Platform.h"

#include <mutex>

namespace mlir_weights {
namespace {

struct RegistryTable {
  std::mutex mutex;
  std::unordered_map<void *, ResourceRegistry *> registries;
};

/// Never destroyed: a context may be destroyed after the static destructors
/// have run.
RegistryTable &getRegistryTable() {
  static RegistryTable *instance = [] {
    auto unlock = [] { getRegistryTable().mutex.unlock(); };
    registerForkHandlers([] { getRegistryTable().mutex.lock(); }, unlock,
                         unlock);
    return new RegistryTable;
  }();
  return *instance;
}

} // namespace

void Resource::release() {
  // The registry owns this object, and is destroyed with its last blob.
  std::shared_ptr<ResourceRegistry> owner = std::move(registry);
  if (this == &owner->resources.front()) {
    std::scoped_lock lock(getRegistryTable().mutex);
    getRegistryTable().registries.erase(owner->context.ptr);
  }
  data = nullptr;
  memory.reset();
}

ResourceRegistry *ResourceRegistry::find(MlirContext context) {
  std::scoped_lock lock(getRegistryTable().mutex);
  auto found = getRegistryTable().registries.find(context.ptr);
  return found == getRegistryTable().registries.end() ? nullptr : found->second;
}

Resource &ResourceRegistry::open(MlirContext context) {
  auto registry = std::make_shared<ResourceRegistry>();
  registry->context = context;
  Resource &sentinel = registry->resources.emplace_back();
  sentinel.data = "";
  sentinel.size = 1;
  std::scoped_lock lock(getRegistryTable().mutex);
  getRegistryTable().registries[context.ptr] = registry.get();
  sentinel.registry = std::move(registry);
  return sentinel;
}

std::string ResourceRegistry::reserveKey(std::string key) {
  if (uint32_t useCount = keyUseCounts[std::hash<std::string>()(key)]++)
    key += "_" + std::to_string(useCount);
  return key;
}

Resource &ResourceRegistry::add(Resource resource) {
  if (resource.data)
    resource.registry = shared_from_this();
  if (isViewed(resource.data, resource.size))
    resource.memory.reset();
  return resources.emplace_back(std::move(resource));
}

void ResourceRegistry::setAttribute(Resource &resource,
                                    MlirAttribute attribute) {
  created.emplace_back(&resource, attribute);
}

Resource *ResourceRegistry::findByAttribute(MlirAttribute attribute) {
  if (countByAttribute == 0)
    byAttribute.reserve(created.size());
  for (; countByAttribute < created.size(); ++countByAttribute)
    byAttribute[created[countByAttribute].second.ptr] =
        created[countByAttribute].first;
  auto found = byAttribute.find(attribute.ptr);
  return found == byAttribute.end() ? nullptr : found->second;
}

void ResourceRegistry::setKey(Resource &resource, std::string key) {
  byKey[std::move(key)] = &resource;
}

Resource *ResourceRegistry::findByKey(const std::string &key,
                                      const KeyReader &readKeys) {
  // Reading runs Python, so another thread may add to `created` meanwhile.
  if (size_t next = countByKey; next < created.size()) {
    std::vector<MlirAttribute> attributes;
    for (size_t i = next; i < created.size(); ++i)
      attributes.push_back(created[i].second);
    for (std::string &read : readKeys(attributes))
      setKey(*created[next++].first, std::move(read));
    countByKey = std::max(countByKey, next);
  }
  auto found = byKey.find(key);
  return found == byKey.end() ? nullptr : found->second;
}

bool ResourceRegistry::isViewed(const char *data, int64_t size) const {
  auto after = viewedRanges.upper_bound(data);
  if (after == viewedRanges.begin())
    return false;
  auto [start, length] = *std::prev(after);
  return data - start + size <= length;
}

} // namespace mlir_weights
