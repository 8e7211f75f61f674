#include "Arrays/BindTensors.h"

#include "Arrays/Conversion.h"
#include "Arrays/Numpy.h"
#include "mlir-weights/Core/Quantization.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

using namespace nanobind::literals;

namespace mlir_weights {
namespace {

using Size2D = std::pair<int64_t, int64_t>;

void constructDecoder(ScaledDecoder *self, Tensor codes, Tensor scales,
                      std::optional<Tensor> zeroPoints, Size2D matrixShape,
                      Size2D blockShape, float zeroPointOffset,
                      float multiplier, float divisor) {
  new (self)
      ScaledDecoder({std::move(codes), std::move(scales), std::move(zeroPoints),
                     matrixShape.first, matrixShape.second, blockShape.first,
                     blockShape.second, zeroPointOffset, multiplier, divisor});
}

Tensor decodeWindow(const ScaledDecoder &self, int64_t offset, Dims shape,
                    Dims strides, nb::handle dtype, nb::handle overflow,
                    nb::handle name) {
  // With one-byte elements, the extent counts elements.
  Tensor window;
  window.relabel(getByteType(), shape);
  window.strides = strides;
  if (shape.size() != strides.size() || offset + window.getExtent().first < 0 ||
      offset + window.getExtent().second > self.getElementCount())
    throw std::invalid_argument("a window of shape " + formatDims(shape) +
                                " exceeds the decoder's elements");
  self.checkMemory();
  return decodeToTensor(self, {offset, std::move(shape), std::move(strides)},
                        parseDtype(dtype), {parseOverflow(overflow), name});
}

} // namespace

void bindQuantization(nb::module_ &module) {
  module.def("with_quantization", &markQuantized, "tensor"_a, "block_type"_a,
             "logical_shape"_a);
  nb::class_<ScaledDecoder>(module, "ScaledDecoder")
      .def("__init__", &constructDecoder, "codes"_a, "scales"_a,
           "zero_points"_a.none(), "matrix_shape"_a, "block_shape"_a,
           "zero_point_offset"_a, "multiplier"_a, "divisor"_a)
      .def("decode", &decodeWindow);
}

} // namespace mlir_weights
