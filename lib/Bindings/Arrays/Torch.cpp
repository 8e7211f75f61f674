#include "Arrays/Torch.h"

#include <algorithm>
#include <stdexcept>

namespace mlir_weights {
namespace {

bool isTorchLoaded() {
  static bool loaded = false;
  if (!loaded) {
    PyObject *modules = PyImport_GetModuleDict();
    PyObject *torch = PyDict_GetItem(modules, INTERNED("torch").ptr());
    if (torch && nb::hasattr(torch, "nn")) {
      getCallback(Callback::RegisterTorch)();
      loaded = true;
    }
  }
  return loaded;
}

int64_t callForInteger(nb::handle object, nb::handle method) {
  return nb::cast<int64_t>(callMethod(object, method));
}

/// Holds a storage, which `.data =`, `set_` and `Module.to` do not free.
class StorageMemory final : public Memory {
public:
  StorageMemory(nb::object storage, int64_t address)
      : references({std::move(storage), {}}), address(address) {}

  void pin() override {
    if (references->owner)
      return;
    check();
    references->owner =
        getCallback(Callback::TorchPinStorage)(references->storage);
  }

  void check() const override {
    if (references->owner && !references->owner.is_none())
      return;
    if (callForInteger(references->storage, INTERNED("data_ptr")) != address)
      throw std::runtime_error(
          "torch has moved or freed the storage behind this view, as "
          "share_memory_() does. Make the view afterwards, or pass copy=True.");
  }

private:
  struct References {
    nb::object storage;
    /// Null until pinned; None if torch can still move the bytes.
    nb::object owner;
  };
  NeedsGil<References> references;
  int64_t address;
};

} // namespace

std::optional<Tensor> importTorch(nb::handle object) {
  if (!isTorchLoaded() ||
      !(object.type().is(getCallback(Callback::TorchTensorType)) ||
        object.type().is(getCallback(Callback::TorchParameterType))))
    return std::nullopt;
  PyObject *argument = object.ptr();
  nb::object exported = nb::steal(PyObject_Vectorcall(
      getCallback(Callback::TorchToDLPack).ptr(), &argument, 1, nullptr));
  if (!exported) {
    PyErr_Clear(); // The slow path reports the cause.
    return std::nullopt;
  }
  Capsule capsule(exported);
  if (!capsule.isOnHost())
    return std::nullopt;
  Tensor tensor = capsule.describe();
  // DLPack drops these two flags.
  if (callMethod(object, INTERNED("is_neg")).is(Py_True) ||
      (tensor.type->kind == Kind::Complex &&
       callMethod(object, INTERNED("is_conj")).is(Py_True)))
    return std::nullopt;

  nb::object storage = callMethod(object, INTERNED("untyped_storage"));
  int64_t address = callForInteger(storage, INTERNED("data_ptr"));
  int64_t size = callForInteger(storage, INTERNED("nbytes"));
  int64_t requiredSize = tensor.getExtent().second;
  if (requiredSize != 0 &&
      reinterpret_cast<int64_t>(tensor.data) - address + requiredSize > size)
    return std::nullopt; // The slow path refuses a shrunken storage.
  tensor.memory = std::make_shared<StorageMemory>(std::move(storage), address);
  return tensor;
}

nb::object getExportedTorchTensor(const Capsule &capsule) {
  if (!isTorchLoaded())
    return {};
  // torch's export starts with a pointer to the tensor. That is an
  // implementation detail, so it is assumed only for deleters that a sample
  // capsule has confirmed.
  auto getFirstWord = [](const Capsule &exported) {
    return *static_cast<void **>(exported.manager);
  };
  static std::vector<void *> deleters;
  static bool sampled = false;
  if (!sampled) {
    for (nb::handle pair : getCallback(Callback::TorchSampleCapsules)()) {
      Capsule sample{nb::object(pair[0])};
      if (reinterpret_cast<int64_t>(getFirstWord(sample)) ==
          nb::cast<int64_t>(pair[1].attr("_cdata")))
        deleters.push_back(sample.deleter);
    }
    sampled = true;
  }
  if (std::count(deleters.begin(), deleters.end(), capsule.deleter) == 0)
    return {};
  return getCallback(Callback::TorchWrapImpl)(
      nb::capsule(getFirstWord(capsule)));
}

} // namespace mlir_weights
