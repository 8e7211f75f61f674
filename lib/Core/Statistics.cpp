#include "mlir-weights/Core/Statistics.h"

#include "mlir-weights/Core/Reader.h"
#include "mlir-weights/Core/Tasks.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>
#include <numeric>

namespace mlir_weights {
namespace {

/// The elements that are converted at a time, into the L1 cache.
constexpr int64_t kRunElements = 2048;
constexpr int64_t kMaxBinCount = int64_t{1} << 16;
/// Bounds the partial results of one tensor.
constexpr int64_t kMaxPartialCount = int64_t{1} << 12;

void requireReal(const Tensor &tensor) {
  if (tensor.type->kind == Kind::Complex)
    throw std::invalid_argument(
        std::string("expected a float or integer type, got ") +
        tensor.type->name);
}

bool isWideInteger(const ElementType &type) {
  return type.isInteger() && type.size() == 8;
}

/// A type that holds each value of `type`: f64 or `type` itself.
const ElementType &getExactType(const ElementType &type) {
  static const ElementType &f64 = *findElementType("f64");
  return isWideInteger(type) ? kElementTypes[type.index()] : f64;
}

/// Permutes the axes of `tensor` into the memory order of `reference`.
Tensor sortAxes(Tensor tensor, const Tensor &reference) {
  std::vector<size_t> order(tensor.shape.size());
  std::iota(order.begin(), order.end(), 0);
  auto getSortKey = [&](size_t axis) {
    return std::pair(-std::abs(reference.strides[axis]), axis);
  };
  std::sort(order.begin(), order.end(),
            [&](size_t a, size_t b) { return getSortKey(a) < getSortKey(b); });
  const Dims strides = tensor.strides;
  for (size_t i = 0; i < order.size(); ++i) {
    tensor.shape[i] = reference.shape[order[i]];
    tensor.strides[i] = strides[order[i]];
  }
  return tensor;
}

template <typename Body>
void forEachRun(int64_t first, int64_t count, Body body) {
  for (int64_t i = 0; i < count; i += kRunElements)
    body(first + i, std::min(kRunElements, count - i));
}

/// A power of two that brings `magnitude` near 1, so that differences and
/// squares neither overflow nor underflow.
double getNormalizingScale(double magnitude) {
  constexpr int kMaxExponent = 1000;
  int exponent = 0;
  std::frexp(magnitude, &exponent);
  return std::ldexp(1.0, -std::clamp(exponent, -kMaxExponent, kMaxExponent));
}

template <typename T>
Statistics summarizeRun(const T *values, int64_t count,
                        const SummaryKernels<T> &kernels,
                        bool isSignedInteger) {
  const Extrema<T> extrema = kernels.findExtrema(values, count);
  Statistics run;
  run.finiteCount = extrema.finiteCount;
  run.zeroCount = extrema.zeroCount;
  if (run.finiteCount != count)
    run.nanCount = std::count_if(values, values + count,
                                 [](T value) { return std::isnan(value); });
  run.infinityCount = count - run.finiteCount - run.nanCount;
  if (run.finiteCount == 0)
    return run;
  auto toNumber = [&](T value) -> Statistics::Number {
    if (isSignedInteger)
      return static_cast<int64_t>(value);
    return std::conditional_t<std::is_integral_v<T>, T, double>{value};
  };
  run.minimum = toNumber(extrema.minimum);
  run.maximum = toNumber(extrema.maximum);

  // Moments about a point within the range do not cancel.
  const auto low = static_cast<double>(extrema.minimum);
  const auto high = static_cast<double>(extrema.maximum);
  const double scale =
      sizeof(T) == 8 ? getNormalizingScale(std::max(-low, high)) : 1;
  const double pivot = std::clamp(0.0, low, high) * scale;
  const Moments moments = kernels.sumMoments(values, count, scale, pivot);
  const double shift = moments.sum / run.finiteCount;
  run.mean = (pivot + shift) / scale;
  run.deviation =
      std::sqrt(
          std::max(moments.squareSum / run.finiteCount - shift * shift, 0.0)) /
      scale;
  return run;
}

template <typename T>
Statistics summarizeTensor(const Tensor &tensor, const ElementType &type,
                           const SummaryKernels<T> &kernels) {
  const RangeReader reader(sortAxes(tensor, tensor), type);
  const bool isSignedInteger =
      tensor.type->kind != Kind::Float && !std::is_unsigned_v<T>;
  // Merging in a fixed order makes the result independent of the thread count.
  constexpr int64_t kBatchElements = kMaxPartialCount * kTaskElements;
  const int64_t size = tensor.getElementCount();
  Statistics total;
  for (int64_t start = 0; start < size; start += kBatchElements) {
    const int64_t batchSize = std::min(kBatchElements, size - start);
    std::vector<Statistics> partials(divideUp(batchSize, kTaskElements));
    runRanges(batchSize, batchSize * type.size(),
              [&](int64_t offset, int64_t length) {
                Statistics partial;
                forEachRun(start + offset, length,
                           [&](int64_t first, int64_t count) {
                             alignas(64) T values[kRunElements];
                             reader.read(first, count, values);
                             partial.merge(summarizeRun(values, count, kernels,
                                                        isSignedInteger));
                           });
                partials[offset / kTaskElements] = partial;
              });
    for (const Statistics &partial : partials)
      total.merge(partial);
  }
  return total;
}

/// Reads runs as doubles. A 64-bit integer is split into a double and a small
/// remainder, both exact.
class DoubleReader {
public:
  explicit DoubleReader(const Tensor &tensor)
      : type(getExactType(*tensor.type)), reader(tensor, type) {}

  /// Adds `sign` times each remainder to `remainders`, if that is not null.
  void read(int64_t first, int64_t count, double *values,
            double *remainders = nullptr, double sign = 1) const {
    reader.read(first, count, values);
    for (int64_t i = 0; type.isInteger() && i < count; ++i) {
      uint64_t bits = 0;
      std::memcpy(&bits, values + i, sizeof bits);
      const bool isNegative = type.kind == Kind::Signed && bits >> 63;
      const uint64_t magnitude = isNegative ? -bits : bits;
      const uint64_t low =
          remainders && magnitude >> 53 ? magnitude & 0x7FF : 0;
      const double direction = isNegative ? -1 : 1;
      values[i] = direction * static_cast<double>(magnitude - low);
      if (remainders)
        remainders[i] += sign * direction * static_cast<double>(low);
    }
  }

private:
  const ElementType &type;
  const RangeReader reader;
};

} // namespace

void Statistics::add(const Tensor &tensor) {
  requireReal(tensor);
  const Kernels &kernels = getKernels();
  const ElementType &type = *tensor.type;
  if (isWideInteger(type))
    merge(type.kind == Kind::Signed
              ? summarizeTensor(tensor, type, kernels.i64Summary)
              : summarizeTensor(tensor, type, kernels.u64Summary));
  else if (type.size() <= 2 || &type == &getF32Type())
    merge(summarizeTensor(tensor, getF32Type(), kernels.f32Summary));
  else
    merge(summarizeTensor(tensor, getExactType(type), kernels.f64Summary));
}

void Statistics::merge(const Statistics &other) {
  nanCount += other.nanCount;
  infinityCount += other.infinityCount;
  zeroCount += other.zeroCount;
  if (other.finiteCount == 0)
    return;
  minimum = finiteCount ? std::min(minimum, other.minimum) : other.minimum;
  maximum = finiteCount ? std::max(maximum, other.maximum) : other.maximum;
  const auto total = static_cast<double>(finiteCount + other.finiteCount);
  const double weight = finiteCount / total;
  const double otherWeight = other.finiteCount / total;
  // The pooled variance, in a form in which no intermediate overflows.
  const double halfDistance = other.mean / 2 - mean / 2;
  deviation = std::hypot(std::hypot(deviation * std::sqrt(weight),
                                    other.deviation * std::sqrt(otherWeight)),
                         halfDistance * (2 * std::sqrt(weight * otherWeight)));
  mean = mean + halfDistance * otherWeight + halfDistance * otherWeight;
  finiteCount += other.finiteCount;
}

Histogram::Histogram(double low, double high, int64_t binCount)
    : low(low), high(high) {
  if (!std::isfinite(low) || !std::isfinite(high) || low > high)
    throw std::invalid_argument(
        "low and high must be finite with low <= high, got " +
        std::to_string(low) + " and " + std::to_string(high));
  if (binCount < 1 || binCount > kMaxBinCount)
    throw std::invalid_argument("bin_count must be from 1 to " +
                                std::to_string(kMaxBinCount) + ", got " +
                                std::to_string(binCount));
  counts.resize(binCount);
}

void Histogram::add(const Tensor &tensor) {
  requireReal(tensor);
  const DoubleReader reader(sortAxes(tensor, tensor));
  const int64_t size = tensor.getElementCount();
  const Bins bins = {low, high, getNormalizingScale(std::max(-low, high)),
                     static_cast<int32_t>(counts.size())};
  std::mutex mutex;
  runRanges(size, size * sizeof(double), [&](int64_t start, int64_t length) {
    // The extra bin counts the elements outside the range.
    std::vector<int32_t> partial(bins.count + 1);
    forEachRun(start, length, [&](int64_t first, int64_t count) {
      alignas(64) double values[kRunElements];
      alignas(64) int32_t indices[kRunElements];
      reader.read(first, count, values);
      getKernels().findBins(values, count, bins, indices);
      for (int64_t i = 0; i < count; ++i)
        ++partial[indices[i]];
    });
    std::scoped_lock lock(mutex);
    for (int32_t i = 0; i < bins.count; ++i)
      counts[i] += partial[i];
  });
}

Difference computeDifference(const Tensor &first, const Tensor &second) {
  requireReal(first);
  requireReal(second);
  if (first.shape != second.shape)
    throw std::invalid_argument("cannot compare shape " +
                                formatDims(first.shape) + " with shape " +
                                formatDims(second.shape));
  const DoubleReader firstReader(sortAxes(first, first));
  const DoubleReader secondReader(sortAxes(second, first));
  const int64_t size = first.getElementCount();
  Difference total = {0, 0};
  std::mutex mutex;
  runRanges(size, 2 * size * sizeof(double),
            [&](int64_t start, int64_t length) {
              Difference partial = {0, 0};
              forEachRun(start, length, [&](int64_t index, int64_t count) {
                alignas(64) double firstValues[kRunElements];
                alignas(64) double secondValues[kRunElements];
                alignas(64) double remainders[kRunElements] = {};
                firstReader.read(index, count, firstValues, remainders, 1);
                secondReader.read(index, count, secondValues, remainders, -1);
                partial = getKernels().compareRuns(firstValues, secondValues,
                                                   remainders, count, partial);
              });
              std::scoped_lock lock(mutex);
              total = {std::max(total.absolute, partial.absolute),
                       std::max(total.relative, partial.relative)};
            });
  return total;
}

} // namespace mlir_weights
