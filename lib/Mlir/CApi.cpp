#include "mlir-weights/Mlir/CApi.h"

#include "mlir-weights/Core/Platform.h"

#include <string>

namespace mlir_weights {

std::unique_ptr<CApi> CApi::load(const char *extensionPath) {
  // A look-up through this handle searches the extension and what it links,
  // and so never finds the functions of another host.
  void *library = findLoadedLibrary(extensionPath);
  if (!library)
    return nullptr;
  auto bind = [&](auto &function, const std::string &name) {
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(
        findSymbol(library, name.c_str()));
    return function != nullptr;
  };

  auto api = std::make_unique<CApi>();
  bool complete = true;
#define MLIR_FUNCTION(result, name, parameters)                                \
  complete &= bind(api->name, #name);
#include "mlir-weights/Mlir/CApi.def"
  if (!complete)
    return nullptr;

  for (const ElementType &type : kElementTypes)
    if (type.floatClass)
      bind(api->floatTypeGet[type.index()],
           std::string("mlir") + type.floatClass + "TypeGet");
  bind(api->mlirContextIsInTransientScope, "mlirContextIsInTransientScope");
  return api;
}

} // namespace mlir_weights
