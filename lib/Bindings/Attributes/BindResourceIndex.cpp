#include "Module.h"

#include "Arrays/Numpy.h"
#include "Attributes/Attributes.h"
#include "Attributes/ResourceIndex.h"
#include "mlir-weights/Mlir/ResourceKey.h"
#include "mlir-weights/Mlir/TextScanner.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <unordered_set>

using namespace nanobind::literals;

namespace mlir_weights {
namespace {

std::vector<Ref> fromHandles(const nb::list &handles) {
  std::vector<Ref> refs;
  for (nb::handle handle : handles)
    refs.push_back(Ref::fromHandle(handle));
  return refs;
}

nb::list toHandles(const std::vector<Ref> &refs) {
  nb::list handles;
  for (const Ref &ref : refs)
    handles.append(ref.toHandle());
  return handles;
}

/// Converts names to `str`, once for each distinct identifier.
class NameCache {
public:
  explicit NameCache(const Host &host) : api(host.getCApi()) {}

  const nb::object &get(const Ref &name) {
    if (name.object)
      return name.object;
    nb::object &text = cache[name.pointer];
    if (!text)
      text = toText(unwrap(api->mlirIdentifierStr({name.pointer})));
    return text;
  }

  nb::object getOperationName(const Ref &op) {
    if (op.object)
      return getAttribute(op.object, INTERNED("name"));
    return get({api->mlirOperationGetName({op.pointer}).ptr});
  }

private:
  const CApi *api;
  std::unordered_map<void *, nb::object> cache;
};

template <ResourceIndex::Uses ModuleScan<Ref>::*Member>
nb::list listUses(ResourceIndex &self) {
  NameCache names(self.context.host);
  nb::list result;
  for (const auto &use : self.scan.*Member)
    result.append(nb::make_tuple(use.operation.toHandle(), names.get(use.name),
                                 use.attribute.toHandle()));
  return result;
}

/// The scanned constants whose value is a resource, or else a `dense<>` that is
/// not a splat.
nb::list listConstants(ResourceIndex &self, bool resources, bool dense) {
  Host &host = self.context.host;
  const CApi *api = host.getCApi();
  NameCache names(host);
  nb::list result;
  for (const auto &[op, name, attribute] : self.scan.constants) {
    const ResourceIndex::Attribute *found =
        self.findAttribute(attribute.pointer);
    if (!(found ? resources : dense))
      continue;
    if (!found &&
        (!(api ? api->mlirAttributeIsADenseElements({attribute.pointer})
               : isInstance(attribute.object, host.denseClass)) ||
         host.isSplat(attribute)))
      continue;
    result.append(nb::make_tuple(op.toHandle(), names.getOperationName(op),
                                 names.get(name), attribute.toHandle(),
                                 host.getAttributeType(attribute).toHandle(),
                                 found ? nb::cast(found->weight) : nb::none()));
  }
  return result;
}

/// The scanned constants whose value is an attribute of another dialect.
nb::list listOpaqueConstants(ResourceIndex &self) {
  std::unordered_set<void *> opaque;
  for (const Ref &attribute : self.scan.opaque)
    opaque.insert(attribute.pointer);
  NameCache names(self.context.host);
  nb::list result;
  for (const auto &[op, name, attribute] : self.scan.constants)
    if (opaque.count(attribute.pointer) != 0)
      result.append(
          nb::make_tuple(op.toHandle(), names.get(name), attribute.toHandle()));
  return result;
}

/// The keys that the attributes of other dialects refer to.
nb::set findOpaqueKeys(ResourceIndex &self) {
  nb::set result;
  if (self.scan.opaque.empty())
    return result;
  std::string text =
      self.context.host.printArray(self.context, self.scan.opaque);
  for (std::string_view token : scanText(text).keyTokens)
    result.add(toText(unquoteKey(token)));
  return result;
}

/// The indices of the table's entries whose placeholders cannot be replaced.
std::vector<size_t> findUnreachable(ResourceIndex &self) {
  const BlobTable &table = *self.table;
  std::vector<bool> isReachable(table.entries.size());
  for (const ResourceIndex::Attribute &attribute : self.attributes)
    if (attribute.placeholder)
      isReachable[attribute.placeholder - table.entries.data()] = true;
  for (nb::handle key : findOpaqueKeys(self))
    if (const BlobTable::Entry *entry = table.findPlaceholder(fromText(key)))
      isReachable[entry - table.entries.data()] = false;
  std::vector<size_t> result;
  for (size_t i = 0; i < isReachable.size(); ++i)
    if (!isReachable[i] && !table.entries[i].isEmbedded)
      result.push_back(i);
  return result;
}

void bindQueries(nb::class_<ResourceIndex> &index) {
  using Scan = ModuleScan<Ref>;
  index.def("assign_names", &ResourceIndex::assignNames)
      .def("list_direct_uses", &listUses<&Scan::directUses>)
      .def("list_nested_uses", &listUses<&Scan::nestedUses>)
      .def("list_symbol_uses", &listUses<&Scan::symbolUses>)
      .def("list_opaque_constants", &listOpaqueConstants)
      .def("list_metadata", &listUses<&Scan::metadata>)
      .def("list_constants", &listConstants, "resources"_a, "dense"_a)
      .def("find_opaque_keys", &findOpaqueKeys)
      .def("find_unreachable", &findUnreachable)
      .def("find_weight",
           [](ResourceIndex &self, nb::handle attribute) {
             const auto *found =
                 self.findAttribute(Ref::fromHandle(attribute).pointer);
             return found ? nb::cast(found->weight) : nb::none();
           })
      .def("get_weights_by_key",
           [](ResourceIndex &self) {
             nb::dict result;
             for (size_t i = 0; i < self.attributes.size(); ++i)
               result[toText(self.getKeys()[i])] = self.attributes[i].weight;
             return result;
           })
      .def("get_attributes",
           [](ResourceIndex &self, size_t weight) {
             nb::list result;
             for (const auto *each = self.weights.at(weight).first; each;
                  each = each->next)
               result.append(each->ref.toHandle());
             return result;
           })
      .def("get_blob",
           [](ResourceIndex &self, size_t weight) {
             return blobToPython(self.getBlob(weight));
           })
      .def("get_size",
           [](ResourceIndex &self, size_t weight) -> nb::object {
             if (const Resource *resource =
                     self.weights.at(weight).first->resource)
               return resource->data ? nb::cast(resource->size) : nb::none();
             std::optional<StoredBlob> blob = self.getBlob(weight);
             return blob ? nb::cast(blob->size) : nb::none();
           })
      .def("view_weight",
           [](ResourceIndex &self, size_t weight, nb::handle type) {
             return viewBlob(self.getBlob(weight),
                             self.requireType(Ref::fromHandle(type)),
                             self.weights[weight].name);
           })
      .def("view_dense", [](ResourceIndex &self, nb::handle handle) {
        const Ref attribute = Ref::fromHandle(handle);
        Tensor tensor = viewDense(
            self.context, attribute,
            self.requireType(self.context.host.getAttributeType(attribute)));
        retainContext(self.context, tensor);
        return tensor;
      });
}

void bindEdits(nb::class_<ResourceIndex> &index) {
  index.def("stage_array", &ResourceIndex::stageArray)
      .def("stage_arrays",
           [](ResourceIndex &self, const nb::list &arrays,
              const nb::list &labels) {
             std::vector<size_t> skipped;
             for (size_t i = 0; i < arrays.size(); ++i)
               if (nb::handle array = arrays[i];
                   array.is_none() || !self.stageArray(i, array, labels[i], 1))
                 skipped.push_back(i);
             return skipped;
           })
      .def("create_resource",
           [](ResourceIndex &self, const Tensor &tensor, const nb::str &name,
              const nb::list &types) {
             Input input = {tensor, {}, {}};
             return toHandles(
                 self.createResource(input, name, fromHandles(types), 1));
           })
      .def("outline_dense",
           [](ResourceIndex &self, nb::handle handle, const nb::str &name) {
             const Ref attribute = Ref::fromHandle(handle);
             const Ref type = self.context.host.getAttributeType(attribute);
             Input input = {
                 viewDense(self.context, attribute, self.requireType(type)),
                 {},
                 {}};
             return self.createResource(input, name, {type}, 1)[0].toHandle();
           })
      .def("declare_resource",
           [](ResourceIndex &self, const nb::str &name, const nb::list &types) {
             return toHandles(self.declare(fromText(name), fromHandles(types)));
           })
      .def("convert_for_blob",
           [](ResourceIndex &self, const Tensor &tensor, nb::handle dtype,
              nb::handle overflow, nb::handle name) {
             tensor.check();
             const ElementType &type = parseDtype(dtype);
             if (tensor.type == &type &&
                 getCopyReason(tensor, type.alignment()).empty())
               return tensor;
             return convertForBlob(self.context, tensor, type,
                                   {parseOverflow(overflow), name});
           })
      .def(
          "replace_attribute",
          [](ResourceIndex &self, nb::handle original, nb::handle replacement) {
            self.findAttribute(Ref::fromHandle(original).pointer)->replacement =
                Ref::fromHandle(replacement);
          })
      .def("get_replacement",
           [](ResourceIndex &self, nb::handle attribute) {
             const auto *found =
                 self.findAttribute(Ref::fromHandle(attribute).pointer);
             return found && found->replacement.pointer
                        ? found->replacement.toHandle()
                        : nb::none();
           })
      .def("has_replacements",
           [](ResourceIndex &self) {
             return std::any_of(
                 self.attributes.begin(), self.attributes.end(),
                 [](const auto &each) { return each.replacement.pointer; });
           })
      .def("bind_staged", &ResourceIndex::bindStaged)
      .def("apply_replacements", &ResourceIndex::applyReplacements)
      .def("get_key_names", &ResourceIndex::getKeyNames);
}

} // namespace

void bindResourceIndex(nb::module_ &module) {
  nb::class_<ScanOptions>(module, "ScanOptions")
      .def(
          "__init__",
          [](ScanOptions *self,
             const std::vector<std::pair<std::string, std::vector<std::string>>>
                 &constantOps,
             std::string metadataName) {
            new (self) ScanOptions{{}, std::move(metadataName)};
            for (const auto &[name, attributeNames] : constantOps)
              self->constantOps.push_back({name, attributeNames});
          });
  nb::class_<ResourceIndex> index(module, "ResourceIndex");
  index.def(nb::init<nb::handle, const ScanOptions &, const BlobTable *>(),
            "op"_a, "options"_a, "table"_a.none(), nb::keep_alive<1, 4>());
  bindQueries(index);
  bindEdits(index);
  module.def("is_compatible", [](const Dims &shape, nb::handle element,
                                 Dims expectedShape,
                                 const nb::str &expectedElement) {
    std::string spelling = fromText(expectedElement);
    return isCompatible(shape, parseDtype(element),
                        {std::move(expectedShape), findElementType(spelling),
                         isSignlessSpelling(spelling)});
  });
}

} // namespace mlir_weights
