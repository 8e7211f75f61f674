#include "mlir-weights/Mlir/ModuleScanner.h"

#include "Callback.h"

#include <algorithm>
#include <unordered_map>

namespace mlir_weights {
namespace {

void walkOperations(const CApi &api, MlirOperation root,
                    const std::function<void(MlirOperation)> &visit) {
  GuardedCallback<MlirOperation> callback(visit);
  api.mlirOperationWalk(
      root,
      [](MlirOperation op, void *data) {
        GuardedCallback<MlirOperation>::call(op, data);
        return MlirWalkResultAdvance;
      },
      &callback, MlirWalkPreOrder);
  callback.rethrow();
}

class Scanner {
public:
  Scanner(const CApi &api, MlirContext context, const ScanOptions &options)
      : api(api) {
    auto intern = [&](const std::string &name) {
      return api.mlirIdentifierGet(context, wrap(name)).ptr;
    };
    metadataName = intern(options.metadataName);
    for (const ConstantOpSpec &spec : options.constantOps) {
      auto &[operationName, attributeNames] = constantOps.emplace_back();
      operationName = intern(spec.operationName);
      for (const std::string &name : spec.attributeNames)
        attributeNames.push_back(intern(name));
    }
  }

  void visitOperation(MlirOperation op) {
    void *name = api.mlirOperationGetName(op).ptr;
    for (const auto &[operationName, attributeNames] : constantOps)
      if (operationName == name)
        return visitConstant(op, attributeNames);
    for (intptr_t i = 0, n = api.mlirOperationGetNumAttributes(op); i < n; ++i)
      visitAttribute(op, api.mlirOperationGetAttribute(op, i));
  }

  ModuleScan<void *> result;

private:
  static constexpr uint8_t kHasResource = 1;
  static constexpr uint8_t kHasSymbol = 2;

  /// Listing inherent attributes interns a dictionary for each one, which costs
  /// more than the rest of the scan. A look-up by name does not.
  void visitConstant(MlirOperation op, const std::vector<void *> &names) {
    for (void *name : names) {
      MlirAttribute value = api.mlirOperationGetAttributeByName(
          op, api.mlirIdentifierStr({name}));
      if (!value.ptr)
        continue;
      result.constants.push_back({op.ptr, name, value.ptr});
      visitAttribute(op, {{name}, value});
    }
    for (intptr_t i = api.mlirOperationGetNumDiscardableAttributes(op);
         i-- > 0;) {
      MlirNamedAttribute named =
          api.mlirOperationGetDiscardableAttribute(op, i);
      if (std::count(names.begin(), names.end(), named.name.ptr) == 0)
        visitAttribute(op, named);
    }
  }

  void visitAttribute(MlirOperation op, MlirNamedAttribute named) {
    ModuleScan<void *>::Use use = {op.ptr, named.name.ptr, named.attribute.ptr};
    if (use.name == metadataName)
      return result.metadata.push_back(use);
    uint8_t contents = classifyAttribute(named.attribute);
    if (contents & kHasSymbol)
      result.symbolUses.push_back(use);
    if (contents & kHasResource)
      (result.resources.back() == use.attribute ? result.directUses
                                                : result.nestedUses)
          .push_back(use);
  }

  uint8_t classifyAttribute(MlirAttribute attribute) {
    if (api.mlirAttributeIsADenseResourceElements(attribute)) {
      result.resources.push_back(attribute.ptr);
      return kHasResource;
    }
    if (api.mlirAttributeIsASymbolRef(attribute))
      return kHasSymbol;
    bool isArray = api.mlirAttributeIsAArray(attribute);
    bool isDictionary = api.mlirAttributeIsADictionary(attribute);
    if (!isArray && !isDictionary &&
        unwrap(api.mlirDialectGetNamespace(
            api.mlirAttributeGetDialect(attribute))) == "builtin")
      return 0;
    if (auto known = visited.find(attribute.ptr); known != visited.end())
      return known->second;

    uint8_t contents = 0;
    if (isArray)
      for (intptr_t i = 0, n = api.mlirArrayAttrGetNumElements(attribute);
           i < n; ++i)
        contents |=
            classifyAttribute(api.mlirArrayAttrGetElement(attribute, i));
    else if (isDictionary)
      for (intptr_t i = 0, n = api.mlirDictionaryAttrGetNumElements(attribute);
           i < n; ++i)
        contents |= classifyAttribute(
            api.mlirDictionaryAttrGetElement(attribute, i).attribute);
    else
      result.opaque.push_back(attribute.ptr);
    return visited[attribute.ptr] = contents;
  }

  const CApi &api;
  void *metadataName;
  std::vector<std::pair<void *, std::vector<void *>>> constantOps;
  std::unordered_map<void *, uint8_t> visited;
};

} // namespace

ModuleScan<void *> scanModule(const CApi &api, MlirOperation root,
                              const ScanOptions &options) {
  Scanner scanner(api, api.mlirOperationGetContext(root), options);
  walkOperations(api, root,
                 [&](MlirOperation op) { scanner.visitOperation(op); });
  return std::move(scanner.result);
}

std::vector<MlirOperation> listOperations(const CApi &api, MlirOperation root) {
  std::vector<MlirOperation> operations;
  walkOperations(api, root,
                 [&](MlirOperation op) { operations.push_back(op); });
  return operations;
}

} // namespace mlir_weights
