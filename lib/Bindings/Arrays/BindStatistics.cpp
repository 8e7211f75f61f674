#include "Arrays/BindTensors.h"

#include "mlir-weights/Core/Statistics.h"

#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <limits>

namespace mlir_weights {
namespace {

template <typename Accumulator>
void addChunks(Accumulator &accumulator, const nb::iterable &chunks) {
  for (nb::handle chunk : chunks) {
    const auto &tensor = nb::cast<const Tensor &>(chunk);
    tensor.check();
    withoutGil(tensor.getByteCount(), [&] { accumulator.add(tensor); });
    // A chunk may be too short for the kernel to check by itself.
    if (PyErr_CheckSignals() != 0)
      throw nb::python_error();
  }
}

} // namespace

void bindStatistics(nb::module_ &module) {
  module.def("compute_statistics", [](const nb::iterable &chunks) {
    Statistics result;
    addChunks(result, chunks);
    if (result.finiteCount == 0) {
      result.mean = result.deviation = std::numeric_limits<double>::quiet_NaN();
      result.minimum = result.maximum = result.mean;
    }
    return nb::make_tuple(result.minimum, result.maximum, result.mean,
                          result.deviation, result.nanCount,
                          result.infinityCount, result.zeroCount);
  });
  module.def("compute_histogram", [](const nb::iterable &chunks, double low,
                                     double high, int64_t binCount) {
    Histogram histogram(low, high, binCount);
    addChunks(histogram, chunks);
    return std::move(histogram.counts);
  });
  module.def("compute_difference",
             [](const Tensor &first, const Tensor &second) {
               first.check();
               second.check();
               Difference result = {};
               withoutGil(first.getByteCount(),
                          [&] { result = computeDifference(first, second); });
               return nb::make_tuple(result.absolute, result.relative);
             });
}

} // namespace mlir_weights
