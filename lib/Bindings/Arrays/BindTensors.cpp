#include "Module.h"

#include "Arrays/BindTensors.h"
#include "Arrays/DLPack.h"
#include "Arrays/Inputs.h"
#include "Arrays/Numpy.h"
#include "mlir-weights/Core/Copy.h"
#include "mlir-weights/Core/CpuQuota.h"
#include "mlir-weights/Core/Kernels.h"
#include "mlir-weights/Core/MappedFile.h"
#include "mlir-weights/Core/Tasks.h"
#include "mlir-weights/Core/ThreadPool.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

using namespace nanobind::literals;

namespace mlir_weights {
namespace {

/// Runs Python's signal handlers, and throws what one of them raises.
void checkSignals() {
  std::exception_ptr error;
  withGil(
      [](void *result) {
        if (PyErr_CheckSignals() != 0)
          *static_cast<std::exception_ptr *>(result) =
              std::make_exception_ptr(nb::python_error());
      },
      &error);
  if (error)
    std::rethrow_exception(error);
}

nb::object toNumpy(const Tensor &tensor) {
  tensor.check();
  return exportNumpy(tensor.packed ? convertTensor(tensor, *tensor.type)
                                   : tensor);
}

nb::object toDLPack(const Tensor &tensor, nb::handle stream,
                    nb::handle maxVersion, nb::handle device, nb::handle copy) {
  if (!stream.is_none() ||
      (!device.is_none() && !nb::tuple(device).equal(nb::make_tuple(1, 0))))
    throw nb::buffer_error("a Tensor is on the CPU, and has no stream");
  tensor.check();
  Copy mode = parseCopy(copy);
  const char *reason = getExportCopyReason(tensor);
  if (reason && mode == Copy::Never)
    throw nb::buffer_error(
        (std::string("cannot export the tensor without a copy: ") + reason +
         ". Pass copy=None to allow one.")
            .c_str());
  bool copies = reason || mode == Copy::Always;
  bool versioned = !maxVersion.is_none() && nb::cast<int>(maxVersion[0]) >= 1;
  return exportCapsule(copies ? convertTensor(tensor, *tensor.type) : tensor,
                       versioned, copies);
}

Tensor createSnapshot(const Tensor &tensor) {
  tensor.check();
  return convertTensor(tensor, *tensor.type);
}

void bindClass(nb::module_ &module) {
  nb::class_<Tensor>(module, "Tensor", nb::is_final(),
                     nb::is_weak_referenceable(),
                     "A strided view that keeps its memory alive.")
      .def_prop_ro(
          "shape",
          [](const Tensor &self) { return nb::tuple(nb::cast(self.shape)); })
      .def_prop_ro("dtype", &getNumpyDtype)
      .def_prop_ro("nbytes", &Tensor::getByteCount)
      .def_prop_ro("data_ptr",
                   [](const Tensor &self) {
                     return reinterpret_cast<uintptr_t>(self.data);
                   })
      .def_prop_ro("ndim", [](const Tensor &self) { return self.shape.size(); })
      .def_prop_ro("size", &Tensor::getElementCount)
      .def_prop_ro(
          "strides",
          [](const Tensor &self) { return nb::tuple(nb::cast(self.strides)); })
      .def_ro("readonly", &Tensor::readOnly)
      .def_prop_ro("_element",
                   [](const Tensor &self) { return self.type->name; })
      .def_prop_ro("_quantization",
                   [](const Tensor &self) -> nb::object {
                     if (!self.quantization)
                       return nb::none();
                     return nb::make_tuple(
                         self.quantization->blockType,
                         nb::tuple(nb::cast(self.getLogicalShape())));
                   })
      .def_ro("_packed", &Tensor::packed)
      .def("_check", &Tensor::check)
      .def("_to_numpy", &toNumpy)
      .def("__dlpack__", &toDLPack, "stream"_a.none() = nb::none(),
           nb::kw_only(), "max_version"_a.none() = nb::none(),
           "dl_device"_a.none() = nb::none(), "copy"_a.none() = nb::none())
      .def("__dlpack_device__",
           [](const Tensor &) { return nb::make_tuple(1, 0); })
      .def("__copy__", [](const Tensor &self) { return self; })
      .def("__deepcopy__",
           [](const Tensor &self, nb::handle) { return createSnapshot(self); })
      .def("__repr__", [](const Tensor &self) {
        return "Tensor(" + formatType(self.shape, *self.type) +
               (self.quantization ? ", " + self.quantization->blockType : "") +
               (self.readOnly ? ", read-only)" : ")");
      });
  module.attr("Tensor").attr("__module__") = "mlir_weights";
}

/// The elements at `offset` in a tensor of bytes.
Tensor reinterpret(const Tensor &bytes, int64_t offset, nb::handle dtype,
                   Dims shape, bool packed) {
  Tensor tensor;
  tensor.relabel(parseDtype(dtype), std::move(shape));
  tensor.packed = packed && tensor.type->isSubByte();
  int64_t size = tensor.getExtent().second;
  if (offset < 0 || size > bytes.getByteCount() - offset)
    throw std::invalid_argument(
        formatType(tensor.shape, *tensor.type) + " needs " +
        std::to_string(size) + " bytes from offset " + std::to_string(offset) +
        ", but there are " + std::to_string(bytes.getByteCount()) + " in all");
  tensor.data = bytes.data + offset;
  tensor.memory = bytes.memory;
  tensor.readOnly = bytes.readOnly;
  return tensor;
}

/// Whether `view`, at `offset`, consists of complete rows of `tensor`.
bool selectsRows(const Tensor &view, int64_t offset, const Tensor &tensor) {
  const int64_t rowBytes = tensor.shape.back();
  auto isRowOffset = [&](int64_t bytes) { return bytes % rowBytes == 0; };
  return tensor.isContiguous() && rowBytes != 0 && !view.shape.empty() &&
         view.shape.back() == rowBytes && view.strides.back() == 1 &&
         isRowOffset(offset) &&
         std::all_of(view.strides.begin(), view.strides.end() - 1, isRowOffset);
}

/// Another strided view within the bytes of `tensor`. `offset` has the unit of
/// the strides.
Tensor restride(const Tensor &tensor, int64_t offset, Dims shape,
                Dims strides) {
  Tensor view = tensor;
  countElements(shape, *tensor.type);
  view.shape = std::move(shape);
  view.strides = std::move(strides);
  const int64_t bitOffset = offset * (tensor.packed ? tensor.type->bits : 8);
  if (view.shape.size() != view.strides.size() || bitOffset % 8 != 0)
    throw std::logic_error("invalid offset or strides for a view");
  view.data += bitOffset / 8;
  auto [low, high] = view.getExtent();
  auto [lowLimit, highLimit] = tensor.getExtent();
  if (low < high &&
      (low + bitOffset / 8 < lowLimit || high + bitOffset / 8 > highLimit))
    throw std::invalid_argument("a view of shape " + formatDims(view.shape) +
                                " exceeds its source of shape " +
                                formatDims(tensor.shape));
  if (view.quantization && !selectsRows(view, offset, tensor))
    view.quantization = nullptr;
  return view;
}

void bindInternals(nb::module_ &module) {
  module.def("restride", &restride);
  module.def("reinterpret", &reinterpret, "bytes"_a, "offset"_a, "dtype"_a,
             "shape"_a, "packed"_a = false);
  module.def(
      "borrow",
      [](nb::handle array, nb::handle name) {
        return importArray(array, name, Copy::IfNeeded).tensor;
      },
      "array"_a.none(), "name"_a.none());
  module.def("export_bytes", [](const Tensor &tensor) {
    tensor.check();
    return exportBytes(getCopyReason(tensor, 1).empty()
                           ? tensor
                           : convertTensor(tensor, *tensor.type));
  });
  module.def("allocate", [](int64_t size) {
    return Tensor::allocate(getByteType(), {size});
  });
  module.def("pack", [](const Tensor &tensor) {
    return packTensor(createSnapshot(tensor));
  });
  module.def("find_largest_bits", [](const Tensor &tensor, unsigned mask) {
    return findLargestBits(toContiguous(tensor, *tensor.type), mask);
  });
  module.def(
      "to_hex", [](const nb::ndarray<nb::ro, uint8_t, nb::c_contig> &bytes,
                   nb::bytearray out) {
        out.resize(2 * bytes.size());
        getKernels().encodeHex(reinterpret_cast<const char *>(bytes.data()),
                               static_cast<char *>(out.data()),
                               static_cast<int64_t>(bytes.size()));
      });
  module.def("from_hex",
             [](const nb::ndarray<nb::ro, uint8_t, nb::c_contig> &text) {
               std::string_view rest(
                   reinterpret_cast<const char *>(text.data()), text.size());
               size_t end = rest.find('"');
               if (end == std::string_view::npos)
                 throw std::invalid_argument(
                     "unterminated hex string: expected a closing quote");
               Tensor bytes;
               withoutGil(static_cast<int64_t>(end),
                          [&] { bytes = decodeHex(rest.substr(0, end)); });
               return bytes;
             });
  module.def("map_file", [](int descriptor, nb::handle path) {
    auto file = std::make_shared<MappedFile>(descriptor, fromText(path));
    return Tensor::fromBytes(file->data(), file->size(), file);
  });
  module.def("read_cpu_quota", [](const std::string &processDirectory) {
    return readCpuQuota(processDirectory).value_or(0);
  });
  module.def(
      "get_element_type",
      [](nb::handle dtype) {
        const ElementType &type = parseDtype(dtype);
        return nb::make_tuple(type.name, type.numpyName, type.bits,
                              type.kind == Kind::Float);
      },
      "dtype"_a.none());
  module.def("select_kernels", &selectKernels);
  module.def("get_thread_count", &getThreadCount);
}

} // namespace

void bindTensors(nb::module_ &module) {
  setInterruptCheck(checkSignals);
  bindClass(module);
  bindInternals(module);
  bindQuantization(module);
  bindStatistics(module);
  module.def(
      "view",
      [](nb::handle array) {
        Input input = importArray(array, nb::none(), Copy::IfNeeded);
        input.tensor.pin();
        input.consume();
        return std::move(input.tensor);
      },
      nb::arg().none());
  module.def(
      "convert",
      [](nb::handle array, nb::handle dtype, nb::handle overflow,
         nb::handle name) {
        const ElementType &type = parseDtype(dtype);
        Input input = importArray(array, name, Copy::IfNeeded);
        Tensor tensor =
            toContiguous(input.tensor, type, {parseOverflow(overflow), name});
        tensor.pin();
        input.consume();
        return tensor;
      },
      "array"_a.none(), "dtype"_a.none(), "overflow"_a.none() = "raise",
      "name"_a.none() = nb::none());
}

} // namespace mlir_weights
