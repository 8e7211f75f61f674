#include "Arrays/Numpy.h"

#include "Arrays/Torch.h"

#include <nanobind/stl/vector.h>

#include <algorithm>

namespace mlir_weights {
namespace {

nb::handle getNdarrayType() { return getCallback(Callback::NdarrayType); }

/// The dtype of each element type, once it has been needed.
std::array<nb::handle, kNumElementTypes> dtypes;

nb::handle getDtype(const ElementType &type) {
  nb::handle &dtype = dtypes[type.index()];
  if (!dtype)
    dtype = getCallback(Callback::GetNumpyDtype)(type.numpyName).release();
  return dtype;
}

const ElementType *findCachedDtype(nb::handle dtype) {
  for (const ElementType &type : kElementTypes)
    if (dtypes[type.index()].is(dtype))
      return &type;
  return nullptr;
}

/// The object that `object` is a view of; None if there is none.
nb::object findBase(nb::handle object) {
  if (isNumpyArray(object))
    return getAttribute(object, INTERNED("base"));
  if (PyMemoryView_Check(object.ptr()))
    return getAttribute(object, INTERNED("obj"));
  if (PyCapsule_CheckExact(object.ptr())) {
    std::optional<Capsule> capsule = Capsule::fromNumpyBase(object);
    nb::object producer = capsule ? findProducer(*capsule) : nb::object();
    return producer ? producer : nb::none();
  }
  // `as_strided` wraps its source in an object with these two attributes.
  if (nb::hasattr(object, INTERNED("__array_interface__")))
    return nb::getattr(object, INTERNED("base"), nb::none());
  return nb::none();
}

/// Holds an array, and stops the owner of its memory from moving that.
class ArrayMemory final : public Memory {
public:
  explicit ArrayMemory(nb::handle array) : references({nb::borrow(array), {}}) {
    constexpr int kMaxChainLength = 1000; // `base` may form a cycle.
    nb::object owner = nb::borrow(array);
    for (int i = 0; i < kMaxChainLength; ++i) {
      nb::object base = findBase(owner);
      if (base.is_none())
        break;
      owner = std::move(base);
    }
    if (isNumpyArray(owner)) {
      // numpy refuses even `resize(refcheck=False)` while this exists.
      references->lock = stealOrThrow(PyWeakref_NewRef(owner.ptr(), nullptr));
    } else if (nb::isinstance<Bytes>(owner)) {
      root = nb::cast<Bytes &>(owner).memory;
    } else if (nb::isinstance<Tensor>(owner)) {
      root = nb::cast<Tensor &>(owner).memory;
    } else if (PyObject_CheckBuffer(owner.ptr())) {
      // numpy may hold no export, which lets an mmap close under it.
      references->lock = nb::steal(PyMemoryView_FromObject(owner.ptr()));
      PyErr_Clear();
    } else if (std::optional<Tensor> tensor = importTorch(owner)) {
      root = tensor->memory;
    }
  }

  void check() const override {
    if (root)
      root->check();
  }
  void pin() override {
    if (root)
      root->pin();
  }

private:
  struct References {
    nb::object array, lock;
  };
  NeedsGil<References> references;
  std::shared_ptr<Memory> root;
};

int getBuffer(PyObject *self, Py_buffer *view, int flags) {
  const Bytes &bytes = *nb::inst_ptr<Bytes>(self);
  return PyBuffer_FillInfo(view, self, bytes.data, bytes.size, bytes.readOnly,
                           flags);
}

} // namespace

void bindBytes(nb::module_ &module) {
  static PyType_Slot slots[] = {
      {Py_bf_getbuffer, reinterpret_cast<void *>(getBuffer)}, {0, nullptr}};
  nb::class_<Bytes>(module, "Bytes", nb::type_slots(slots));
}

nb::object exportBytes(const Tensor &tensor) {
  auto [low, high] = tensor.getExtent();
  // To numpy, a null pointer is a request to allocate.
  static char emptyBuffer;
  return nb::cast(Bytes{high > low ? tensor.data + low : &emptyBuffer,
                        high - low, tensor.readOnly, tensor.memory});
}

nb::object findProducer(const Capsule &capsule) {
  if (const Tensor *tensor = capsule.getExportedTensor())
    return nb::cast(*tensor, nb::rv_policy::copy);
  // numpy's manager is the array. That is an implementation detail, so it is
  // assumed only for deleters that a sample capsule has confirmed.
  static std::vector<void *> deleters;
  if (deleters.empty())
    for (nb::handle pair : getCallback(Callback::NumpySampleCapsules)()) {
      Capsule sample{nb::object(pair[0])};
      if (sample.manager == nb::object(pair[1]).ptr())
        deleters.push_back(sample.deleter);
    }
  if (std::count(deleters.begin(), deleters.end(), capsule.deleter) != 0)
    return nb::borrow(static_cast<PyObject *>(capsule.manager));
  return getExportedTorchTensor(capsule);
}

bool isNumpyArray(nb::handle object) {
  return isInstance(object, getNdarrayType());
}

Tensor importNumpy(nb::handle array) {
  if (!array.type().is(getNdarrayType()) && nb::hasattr(array, "mask"))
    throwTypeError("a masked array would lose its mask. Call filled() first.");
  Tensor tensor;
  nb::object dtype = getAttribute(array, INTERNED("dtype"));
  tensor.type = findCachedDtype(dtype);
  if (!tensor.type) {
    tensor.type = &parseDtype(dtype);
    tensor.swapped = !nb::cast<bool>(dtype.attr("isnative"));
  }
  // nanobind cannot take these: numpy gives neither DLPack nor a buffer format
  // for ml_dtypes. A buffer with no format works for every dtype.
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0)
    throw nb::python_error();
  std::unique_ptr<Py_buffer, void (*)(Py_buffer *)> release(&view,
                                                            PyBuffer_Release);
  tensor.data = static_cast<char *>(view.buf);
  tensor.shape.assign(view.shape, view.shape + view.ndim);
  tensor.strides.assign(view.strides, view.strides + view.ndim);
  tensor.readOnly = view.readonly;
  tensor.memory = std::make_shared<ArrayMemory>(array);
  return tensor;
}

nb::object exportNumpy(const Tensor &tensor) {
  return getNdarrayType()(tensor.shape, getNumpyDtype(tensor),
                          exportBytes(tensor), -tensor.getExtent().first,
                          tensor.strides);
}

nb::object getNumpyDtype(const Tensor &tensor) {
  nb::handle dtype = getDtype(*tensor.type);
  return tensor.swapped ? dtype.attr("newbyteorder")() : nb::borrow(dtype);
}

const ElementType &parseDtype(nb::handle dtype) {
  if (const ElementType *type = findCachedDtype(dtype))
    return *type;
  bool isText = nb::isinstance<nb::str>(dtype);
  std::string name = fromText(
      isText ? nb::borrow(dtype) : getCallback(Callback::GetDtypeName)(dtype));
  if (const ElementType *type = findElementType(name)) {
    // The next array of this dtype then hits the dtype cache.
    if (!isText)
      getDtype(*type);
    return *type;
  }
  std::string known;
  for (const ElementType &type : kElementTypes)
    known += std::string(known.empty() ? "" : ", ") + type.name;
  throwTypeError("the dtype " + getRepr(dtype) +
                 " is not supported. Use one of " + known + ".");
}

} // namespace mlir_weights
