/// One-pass summaries of real tensors. Each accumulates any number of chunks.

#pragma once

#include "mlir-weights/Core/Kernels.h"
#include "mlir-weights/Core/Tensor.h"

#include <variant>

namespace mlir_weights {

/// The range, mean and deviation cover the finite elements only.
struct Statistics {
  using Number = std::variant<double, int64_t, uint64_t>;

  int64_t finiteCount = 0, nanCount = 0, infinityCount = 0, zeroCount = 0;
  /// Meaningless while `finiteCount` is 0. Integers are exact.
  Number minimum, maximum;
  double mean = 0, deviation = 0;

  /// Every tensor must have the same element type.
  void add(const Tensor &tensor);
  void merge(const Statistics &other);
};

/// Equal bins from `low` to `high`, of which the last includes `high`.
struct Histogram {
  /// Throws unless the range is finite and ordered and `binCount` is valid.
  Histogram(double low, double high, int64_t binCount);

  void add(const Tensor &tensor);

  double low, high;
  std::vector<int64_t> counts;
};

/// The largest errors between two tensors. Throws if their shapes differ.
Difference computeDifference(const Tensor &first, const Tensor &second);

} // namespace mlir_weights
