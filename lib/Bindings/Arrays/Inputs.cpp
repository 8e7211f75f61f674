#include "Arrays/Inputs.h"

#include "Arrays/Numpy.h"
#include "Arrays/Torch.h"

#include <stdexcept>

namespace mlir_weights {
namespace {

class Importer {
public:
  Importer(nb::handle name, Copy copy) : name(name), copy(copy) {}

  Input run(nb::handle array) {
    input.tensor = import(array);
    input.tensor.check();
    return std::move(input);
  }

private:
  Tensor import(nb::handle array) {
    if (isNumpyArray(array))
      return importNumpy(array);
    if (nb::isinstance<Tensor>(array))
      return nb::cast<const Tensor &>(array);
    if (std::optional<Tensor> tensor = importTorch(array))
      return std::move(*tensor);
    if (PyCapsule_CheckExact(array.ptr()))
      return importCapsule(array, {});
    if (std::optional<Tensor> tensor = importAttribute(array))
      return std::move(*tensor);
    if (isInstance(array, getCallback(Callback::DonationType))) {
      input.donation = nb::borrow(array);
      return import(array.attr("peek")());
    }
    return adapt(getCallback(Callback::AdaptArray), array);
  }

  /// Calls `adapter` for an importable object with the values of `array`.
  Tensor adapt(nb::handle adapter, nb::handle array) {
    if (++adaptationCount > 4)
      throwTypeError("cannot read " + describeName(name) + ", a " +
                     getTypeName(array));
    nb::object adapted =
        adapter(array, describeName(name).c_str(), copy != Copy::Never);
    if (!adapted[1].is_none())
      input.origin = adapted[1];
    nb::object replacement = adapted[0];
    return PyCapsule_CheckExact(replacement.ptr())
               ? importCapsule(replacement, array)
               : import(replacement);
  }

  Tensor importCapsule(nb::handle object, nb::handle producer) {
    Capsule capsule(object);
    if (nb::object source = getExportedTorchTensor(capsule)) {
      // The capsule's shape and strides point into the live tensor, whereas its
      // rank and address are from the time of the export.
      Tensor tensor = import(source);
      if (capsule.tensor->ndim != nb::cast<int>(source.attr("ndim")) ||
          (!input.origin && tensor.getElementCount() != 0 &&
           tensor.data != static_cast<char *>(capsule.tensor->data) +
                              capsule.tensor->byte_offset))
        throw std::invalid_argument(
            "the torch tensor was reshaped or moved after its DLPack capsule "
            "was exported. Pass the tensor itself.");
      consumeCapsule(object);
      return tensor;
    }
    if (capsule.isAmbiguous()) {
      // JAX pads sub-byte elements, and this capsule has no flag for that.
      if (producer && nb::hasattr(producer, "__array__"))
        return adapt(getCallback(Callback::AdaptViaNumpy), producer);
      throw std::invalid_argument(
          "an unversioned DLPack capsule does not say whether its sub-byte "
          "elements are packed. Pass the array itself.");
    }
    if (!capsule.isOnHost())
      throw std::invalid_argument(
          "the DLPack capsule is for device type " +
          std::to_string(capsule.tensor->device.device_type) +
          ", not the CPU. Pass the array itself, so that it can be copied.");
    Tensor tensor = capsule.describe();
    // JAX's arrays are immutable, and its capsules have no flag for that.
    tensor.readOnly |= !capsule.versioned && producer &&
                       nb::hasattr(producer, "unsafe_buffer_pointer");
    nb::object source = findProducer(capsule);
    std::shared_ptr<Memory> exported = consumeCapsule(object);
    tensor.memory = source ? import(source).memory : exported;
    return tensor;
  }

  nb::handle name;
  Copy copy;
  Input input;
  int adaptationCount = 0;
};

} // namespace

Copy parseCopy(nb::handle copy) {
  if (copy.is_none())
    return Copy::IfNeeded;
  if (!PyBool_Check(copy.ptr()))
    throwTypeError("copy= must be None, True or False, got " + getRepr(copy));
  return copy.is(Py_True) ? Copy::Always : Copy::Never;
}

Input importArray(nb::handle array, nb::handle name, Copy copy) {
  try {
    return Importer(name, copy).run(array);
  } catch (const std::invalid_argument &error) {
    if (name.is_none())
      throw;
    throw std::invalid_argument("cannot read " + describeName(name) + ": " +
                                error.what());
  } catch (const nb::builtin_exception &error) {
    if (name.is_none() || error.type() != nb::exception_type::type_error)
      throw;
    throwTypeError("cannot read " + describeName(name) + ": " + error.what());
  }
}

} // namespace mlir_weights
