/// The kernels that reduce a run of elements to a few numbers.

#pragma once

#include "Loops.h"

#include <limits>
#include <type_traits>

namespace mlir_weights {
namespace {

inline unsigned findLargest(const char *data, int64_t count, int64_t size,
                            unsigned mask) {
  auto scan = [=](auto largest) -> unsigned {
    using T = decltype(largest);
    for (int64_t i = 0; i < count; ++i) {
      T value = load<T>(data + i * sizeof(T)) & static_cast<T>(mask);
      largest = value > largest ? value : largest;
    }
    return largest;
  };
  return size == 1 ? scan(uint8_t{}) : scan(uint16_t{});
}

constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <typename T> bool isFinite(T value) {
  if constexpr (std::is_integral_v<T>)
    return true;
  else
    return __builtin_isfinite(value);
}

template <typename T> Extrema<T> findExtrema(const T *values, int64_t count) {
  constexpr T kLowest = std::numeric_limits<T>::lowest();
  constexpr T kHighest = std::numeric_limits<T>::max();
  // Counters as wide as the values keep the lanes aligned.
  using Counter = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  T minimum = kHighest;
  T maximum = kLowest;
  Counter finiteCount = 0;
  Counter zeroCount = 0;
#pragma omp simd reduction(min : minimum) reduction(max : maximum)             \
    reduction(+ : finiteCount, zeroCount)
  for (int64_t i = 0; i < count; ++i) {
    const T value = values[i];
    const T low = isFinite(value) ? value : kHighest;
    const T high = isFinite(value) ? value : kLowest;
    minimum = low < minimum ? low : minimum;
    maximum = high > maximum ? high : maximum;
    finiteCount += isFinite(value) ? 1 : 0;
    zeroCount += value == 0 ? 1 : 0;
  }
  return {minimum, maximum, finiteCount, zeroCount};
}

template <typename T>
Moments sumMoments(const T *values, int64_t count, double scale, double pivot) {
  double sum = 0;
  double squareSum = 0;
#pragma omp simd reduction(+ : sum, squareSum)
  for (int64_t i = 0; i < count; ++i) {
    const double shifted = static_cast<double>(values[i]) * scale - pivot;
    const double term = isFinite(shifted) ? shifted : 0;
    sum += term;
    squareSum += term * term;
  }
  return {sum, squareSum};
}

template <typename T>
constexpr SummaryKernels<T> kSummaryKernels = {findExtrema<T>, sumMoments<T>};

inline void findBins(const double *values, int64_t count, Bins bins,
                     int32_t *indices) {
  const double origin = bins.low * bins.scale;
  const double width =
      bins.low < bins.high ? bins.high * bins.scale - origin : 1;
  const double binCount = bins.count;
  for (int64_t i = 0; i < count; ++i) {
    double index = (values[i] * bins.scale - origin) * binCount / width;
    index = index < binCount - 1 ? index : binCount - 1;
    index = values[i] >= bins.low ? index : binCount;
    index = values[i] <= bins.high ? index : binCount;
    indices[i] = static_cast<int32_t>(index);
  }
}

inline Difference compareRuns(const double *first, const double *second,
                              const double *remainders, int64_t count,
                              Difference largest) {
  double absolute = largest.absolute;
  double relative = largest.relative;
#pragma omp simd reduction(max : absolute, relative)
  for (int64_t i = 0; i < count; ++i) {
    const double a = first[i];
    const double b = second[i];
    // Equal infinities give NaN, as two NaNs do, and no maximum selects a NaN.
    double error = __builtin_fabs(a - b + remainders[i]);
    error = __builtin_isnan(a) != __builtin_isnan(b) ? kInfinity : error;
    const double magnitude = __builtin_fabs(a) > __builtin_fabs(b)
                                 ? __builtin_fabs(a)
                                 : __builtin_fabs(b);
    const double quotient = error / magnitude;
    const double ratio = error == kInfinity ? kInfinity : quotient;
    absolute = error > absolute ? error : absolute;
    relative = ratio > relative ? ratio : relative;
  }
  return {absolute, relative};
}

} // namespace
} // namespace mlir_weights
