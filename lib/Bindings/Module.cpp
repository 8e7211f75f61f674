#include "Module.h"

#include "Arrays/Numpy.h"
#include "Attributes/Attributes.h"
#include "Attributes/Readback.h"
#include "Hosts/Discovery.h"

#include <cerrno>
#include <system_error>

using namespace mlir_weights;

namespace {

void bindCallbacks(nb::module_ &module) {
  module.def("register_callbacks", [](const nb::kwargs &objects) {
#define X(name)                                                                \
  if (objects.contains(#name))                                                 \
    callbacks[static_cast<size_t>(Callback::name)] =                           \
        nb::object(objects[#name]).release();
    MLIR_WEIGHTS_CALLBACKS(X)
#undef X
  });
}

/// The arguments are unconverted handles, for better errors than nanobind's.
void bindAttributes(nb::module_ &module) {
  module.def(
      "create_resource",
      [](nb::handle array, nb::handle name, nb::handle type, nb::handle dtype,
         nb::handle copy, nb::handle alignment, nb::handle isMutable,
         nb::handle context, nb::handle overflow) {
        return buildResource(array, name,
                             {type, dtype, parseCopy(copy), alignment,
                              !isMutable.is(Py_False) && nb::bool_(isMutable),
                              context, parseOverflow(overflow)});
      },
      nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg().none(),
      nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg().none(),
      nb::arg().none());
  module.def(
      "create_dense",
      [](nb::handle array, nb::handle type, nb::handle dtype,
         nb::handle context, nb::handle overflow) {
        return buildDense(array, type, dtype, context, parseOverflow(overflow));
      },
      nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg().none(),
      nb::arg().none());
  module.def(
      "create_resources",
      [](nb::handle arrays, nb::handle dtype, nb::handle copy,
         nb::handle context, nb::handle overflow) {
        return buildResources(arrays, dtype, parseCopy(copy), context,
                              parseOverflow(overflow));
      },
      nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg().none(),
      nb::arg().none());
}

} // namespace

NB_MODULE(_native, module) {
  // Contexts that are alive at exit still reference the extension's objects.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr &error,
                                       void *) {
    try {
      std::rethrow_exception(error);
    } catch (const std::system_error &system) {
      PyErr_SetObject(
          PyExc_OSError,
          nb::make_tuple(system.code().value(), toText(system.what())).ptr());
    }
  });
  importAttribute = [](nb::handle object) -> std::optional<Tensor> {
    if (!findHost(object, &Host::attributeClass))
      return std::nullopt;
    return viewAttribute(object);
  };
  bindCallbacks(module);
  bindBytes(module);
  bindTensors(module);
  bindAttributes(module);
  bindHosts(module);
  bindResourceIndex(module);
  bindDocuments(module);
}
