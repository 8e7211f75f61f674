#include "Arrays/DLPack.h"

#include <algorithm>
#include <stdexcept>

namespace mlir_weights {
namespace {

// The two managed tensors of dlpack.h.
struct Unversioned {
  static constexpr const char *kName = "dltensor";
  nb::dlpack::dltensor tensor;
  void *manager;
  void (*deleter)(Unversioned *);
};

struct Versioned {
  static constexpr const char *kName = "dltensor_versioned";
  uint32_t major, minor;
  void *manager;
  void (*deleter)(Versioned *);
  uint64_t flags;
  nb::dlpack::dltensor tensor;
};

constexpr uint64_t kReadOnly = 1;
constexpr uint64_t kCopied = 2;
constexpr uint64_t kPadded = 4;
constexpr int32_t kCpu = 1;
constexpr int32_t kCudaHost = 3;
constexpr int32_t kRocmHost = 11;

template <typename Managed> Managed *getManagedTensor(PyObject *capsule) {
  if (!PyCapsule_IsValid(capsule, Managed::kName))
    return nullptr;
  return static_cast<Managed *>(PyCapsule_GetPointer(capsule, Managed::kName));
}

class CapsuleMemory final : public Memory {
public:
  explicit CapsuleMemory(nb::ndarray<nb::ro> array) : array(std::move(array)) {}

private:
  NeedsGil<nb::ndarray<nb::ro>> array;
};

template <typename Managed> struct Export {
  Managed managed;
  Tensor tensor;
  /// In elements.
  Dims strides = {};

  static void destroy(Managed *self) {
    delete static_cast<Export *>(self->manager);
  }
};

template <typename Managed>
nb::object createCapsule(Tensor tensor, Managed managed) {
  auto owner = std::make_unique<Export<Managed>>(
      Export<Managed>{managed, std::move(tensor)});
  Tensor &exported = owner->tensor;
  owner->strides = exported.strides;
  const ElementType &type = *exported.type;
  for (int64_t &stride : owner->strides)
    stride /= type.size();
  owner->managed.tensor = {
      exported.data,
      {kCpu, 0},
      static_cast<int32_t>(exported.shape.size()),
      {type.dlpackCode, type.kind == Kind::Bool ? uint8_t{8} : type.bits, 1},
      exported.shape.data(),
      owner->strides.data(),
      0};
  owner->managed.manager = owner.get();
  owner->managed.deleter = Export<Managed>::destroy;
  nb::object capsule = stealOrThrow(
      PyCapsule_New(&owner->managed, Managed::kName, [](PyObject *self) {
        // A consumer renames the capsule, and calls the deleter itself.
        if (Managed *unused = getManagedTensor<Managed>(self))
          unused->deleter(unused);
      }));
  std::ignore = owner.release();
  return capsule;
}

} // namespace

template <typename Managed> void Capsule::read(const Managed &managed) {
  tensor = &managed.tensor;
  manager = managed.manager;
  deleter = reinterpret_cast<void *>(managed.deleter);
}

std::optional<Capsule> Capsule::fromNumpyBase(nb::handle base) {
  const char *name = PyCapsule_GetName(base.ptr());
  const void *managed = PyCapsule_GetPointer(base.ptr(), name);
  Capsule result;
  if (name && std::string_view(name) == "numpy_dltensor")
    result.read(*static_cast<const Unversioned *>(managed));
  else if (name && std::string_view(name) == "numpy_dltensor_versioned")
    result.read(*static_cast<const Versioned *>(managed));
  else
    return std::nullopt;
  return result;
}

const Tensor *Capsule::getExportedTensor() const {
  if (deleter == reinterpret_cast<void *>(Export<Versioned>::destroy))
    return &static_cast<Export<Versioned> *>(manager)->tensor;
  if (deleter == reinterpret_cast<void *>(Export<Unversioned>::destroy))
    return &static_cast<Export<Unversioned> *>(manager)->tensor;
  return nullptr;
}

Capsule::Capsule(nb::handle capsule) {
  if (const auto *unversioned = getManagedTensor<Unversioned>(capsule.ptr())) {
    read(*unversioned);
  } else if (const auto *managed = getManagedTensor<Versioned>(capsule.ptr())) {
    if (managed->major != 1)
      throw std::invalid_argument("the capsule is of DLPack version " +
                                  std::to_string(managed->major) +
                                  ". Export it with max_version=(1, 1).");
    read(*managed);
    versioned = true;
    flags = managed->flags;
  } else if (PyCapsule_IsValid(capsule.ptr(), "used_dltensor") ||
             PyCapsule_IsValid(capsule.ptr(), "used_dltensor_versioned")) {
    throw std::invalid_argument("the DLPack capsule was already consumed. Pass "
                                "the array itself, or export it again.");
  } else {
    throwTypeError("expected a DLPack capsule, got " + getRepr(capsule));
  }
}

bool Capsule::isOnHost() const {
  int32_t device = tensor->device.device_type;
  return device == kCpu || device == kCudaHost || device == kRocmHost;
}

bool Capsule::isAmbiguous() const {
  return !versioned && tensor->dtype.bits < 8 && tensor->dtype.lanes == 1;
}

Tensor Capsule::describe() const {
  auto [code, bits, lanes] = tensor->dtype;
  Tensor result;
  result.type = findElementType(code, bits);
  if (!result.type || lanes == 0)
    throwTypeError("the DLPack type with code " + std::to_string(code) + ", " +
                   std::to_string(bits) + " bits and " + std::to_string(lanes) +
                   " lanes is not supported");
  if (tensor->ndim < 0)
    throw std::invalid_argument("the DLPack capsule has a negative rank");
  result.packed = bits < 8 && !(flags & kPadded);
  result.readOnly = flags & kReadOnly;
  result.data = static_cast<char *>(tensor->data) + tensor->byte_offset;
  result.shape.assign(tensor->shape, tensor->shape + tensor->ndim);
  if (countElements(result.shape, *result.type) != 0 && !tensor->data)
    throw std::invalid_argument(
        "the tensor has a shape but no data, like a fake or meta tensor. Load "
        "its real values first.");
  result.strides = tensor->strides
                       ? Dims(tensor->strides, tensor->strides + tensor->ndim)
                       : getContiguousStrides(result.shape, 1);
  for (int64_t &stride : result.strides)
    stride *= result.type->size() * lanes;
  if (lanes == 1)
    return result;

  // The lanes of an element, as in float4_e2m1fn_x2, extend the last dimension.
  result.shape.push_back(lanes);
  result.strides.push_back(result.type->size());
  if (size_t rank = result.shape.size(); rank > 1) {
    if (result.shape[rank - 2] > 1 &&
        result.strides[rank - 2] != result.type->size() * lanes)
      throw std::invalid_argument(
          "the last dimension of a tensor with " + std::to_string(lanes) +
          " values in each element is not contiguous. Make it so first.");
    result.shape[rank - 2] *= lanes;
    result.shape.pop_back();
    result.strides.erase(result.strides.end() - 2);
  }
  return result;
}

std::shared_ptr<Memory> consumeCapsule(nb::handle capsule) {
  return std::make_shared<CapsuleMemory>(
      nb::cast<nb::ndarray<nb::ro>>(capsule, /*convert=*/false));
}

const char *getExportCopyReason(const Tensor &tensor) {
  if (tensor.packed)
    return "it is packed";
  if (tensor.swapped)
    return "it is byte-swapped";
  if (!tensor.isAligned(tensor.type->alignment()))
    return "it is misaligned";
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    // DLPack allows these, but torch aborts on them.
    if (tensor.strides[i] < 0)
      return "it has a negative stride";
    if (tensor.strides[i] % tensor.type->size() != 0)
      return "a stride is not a multiple of its element size";
  }
  return nullptr;
}

nb::object exportCapsule(Tensor tensor, bool versioned, bool copied) {
  const ElementType &type = *tensor.type;
  bool padded = type.isSubByte() && type.kind != Kind::Bool;
  if (type.dlpackCode == kNoDLPackCode || (padded && !versioned))
    throw nb::buffer_error((std::string("this consumer's DLPack cannot hold ") +
                            type.name + ". Use numpy(), torch() or jax().")
                               .c_str());
  if (!versioned)
    return createCapsule(std::move(tensor), Unversioned{});
  uint64_t flags = (tensor.readOnly ? kReadOnly : 0) | (copied ? kCopied : 0) |
                   (padded ? kPadded : 0);
  return createCapsule(std::move(tensor),
                       Versioned{1, 1, nullptr, nullptr, flags, {}});
}

} // namespace mlir_weights
