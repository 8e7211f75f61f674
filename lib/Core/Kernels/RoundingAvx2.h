/// Faster forms of the common conversions of Rounding.h, with the same results.
/// No step depends on the rounding mode or on flush-to-zero.

#pragma once

#include "Loops.h"
#include "Rounding.h"

#include <immintrin.h>

namespace mlir_weights {
namespace {

/// The shortest row that the functions below accept.
constexpr int64_t kAvx2Step = 16;

template <typename From> __m256 loadEightFloats(const char *source) {
  if constexpr (std::is_same_v<From, F32>)
    return load<__m256>(source);
  else if constexpr (std::is_same_v<From, F16>)
    return _mm256_cvtph_ps(load<__m128i>(source));
  else
    return _mm256_castsi256_ps(
        _mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(source)), 16));
}

/// Each result is in the low half of its lane. It is wrong for a NaN.
inline __m256i roundToBF16(__m256 values) {
  using Lanes = uint32_t __attribute__((vector_size(32)));
  const auto bits = load<Lanes>(&values);
  const Lanes rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return load<__m256i>(&rounded);
}

/// Returns true if the rows need a second pass: to f16, if a result is not
/// finite; to bf16, if there is a NaN, whose result is wrong.
template <typename From, typename To> bool roundRowsAvx2(const Rows &rows) {
  constexpr int64_t kSize = sizeof(typename From::Bits);
  __m256i flags = _mm256_setzero_si256();
  forEachStep<kAvx2Step, kSize, 2>(
      rows, [&](const char *source, char *target, int64_t /*length*/) {
        const __m256 low = loadEightFloats<From>(source);
        const __m256 high = loadEightFloats<From>(source + 8 * kSize);
        if constexpr (std::is_same_v<To, F16>) {
          const __m256i results =
              _mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                               _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
          const __m256i infinity = _mm256_set1_epi16(F16::kInfinity);
          flags |= _mm256_cmpeq_epi16(results & infinity, infinity);
          store(target, results);
        } else {
          flags |= _mm256_castps_si256(_mm256_cmp_ps(low, high, _CMP_UNORD_Q));
          // Packing interleaves the 128-bit halves, and the permutation undoes
          // that.
          const __m256i packed =
              _mm256_packus_epi32(roundToBF16(low), roundToBF16(high));
          store(target, _mm256_permute4x64_epi64(packed, 0xD8));
        }
      });
  return !_mm256_testz_si256(flags, flags);
}

/// As `encodeByteFloat`, for a format with a negative zero and at most three
/// mantissa bits. Returns true if a value is out of range or is a NaN, whose
/// result is wrong.
///
/// Each value is rounded to odd, with two spare bits, and scaled so that the
/// format's subnormals are those of f16. That f16 is exact, unless the result
/// is zero, and the last rounding is on 16-bit lanes.
template <typename From>
bool encodeByteFloatsAvx2(const Rows &rows, const ByteFloat &format) {
  constexpr int64_t kSize = sizeof(typename From::Bits);
  const int droppedBits = F16::kMantissa - format.mantissaBits;
  const __m128i toCode = _mm_cvtsi32_si128(droppedBits);
  const __m128i toSign = _mm_cvtsi32_si128(15 - format.signShift);
  const __m256i belowHalf = _mm256_set1_epi16((1 << (droppedBits - 1)) - 1);
  const __m256i stickyBits =
      _mm256_set1_epi32((1 << (F32::kMantissa - format.mantissaBits - 2)) - 1);
  const float scale =
      1.0F / static_cast<float>(1 << (F16::kBias - format.bias));
  auto loadHalves = [=](const char *source) {
    const __m256i bits = _mm256_castps_si256(loadEightFloats<From>(source));
    const __m256i odd =
        (bits | _mm256_add_epi32(bits & stickyBits, stickyBits)) & ~stickyBits;
    return _mm256_cvtps_ph(_mm256_castsi256_ps(odd) * scale,
                           _MM_FROUND_TO_ZERO);
  };
  __m256i largest = _mm256_setzero_si256();
  forEachStep<kAvx2Step, kSize, 1>(rows, [&](const char *source, char *target,
                                             int64_t /*length*/) {
    const __m256i halves =
        _mm256_set_m128i(loadHalves(source + 8 * kSize), loadHalves(source));
    const __m256i magnitudes = halves & _mm256_set1_epi16(F16::kMagnitude);
    const __m256i isOdd =
        _mm256_srl_epi16(magnitudes, toCode) & _mm256_set1_epi16(1);
    const __m256i codes = _mm256_srl_epi16(
        _mm256_add_epi16(_mm256_add_epi16(magnitudes, belowHalf), isOdd),
        toCode);
    largest = _mm256_max_epu16(largest, codes);
    const __m256i results =
        codes | _mm256_srl_epi16(halves ^ magnitudes, toSign);
    store(target, _mm_packus_epi16(_mm256_castsi256_si128(results),
                                   _mm256_extracti128_si256(results, 1)));
  });
  const __m256i flags =
      _mm256_cmpgt_epi16(largest, _mm256_set1_epi16(format.largestCode));
  return !_mm256_testz_si256(flags, flags);
}

/// As `decodeByteFloat`. Its formats have at most four exponent bits, so a
/// shift makes each code an f16 that differs from its value by a power of two.
inline void decodeByteFloatsAvx2(const Rows &rows, const ByteFloat &format) {
  const __m256i toSignBit = _mm256_set1_epi16(1 << (15 - format.signShift));
  const __m256i toMantissa =
      _mm256_set1_epi16(1 << (F16::kMantissa - format.mantissaBits));
  const __m256i magnitudeMask = _mm256_set1_epi16((1 << format.signShift) - 1);
  const __m256i largest = _mm256_set1_epi16(format.largestCode);
  const auto scale = static_cast<float>(1 << (F16::kBias - format.bias));
  forEachStep<kAvx2Step, 1, 4>(rows, [=](const char *source, char *target,
                                         int64_t /*length*/) {
    const __m256i codes = _mm256_cvtepu8_epi16(load<__m128i>(source));
    const __m256i magnitudes = codes & magnitudeMask;
    const __m256i halves =
        _mm256_mullo_epi16(codes ^ magnitudes, toSignBit) |
        _mm256_blendv_epi8(_mm256_mullo_epi16(magnitudes, toMantissa),
                           _mm256_set1_epi16(F16::kInfinity | F16::kOne / 2),
                           _mm256_cmpgt_epi16(magnitudes, largest));
#if KERNELS_WIDTH == 64
    store(target, _mm512_maskz_cvtph_ps(0xFFFF, halves) * scale);
#else
    store(target, _mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * scale);
    store(target + 32, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * scale);
#endif
  });
}

} // namespace
} // namespace mlir_weights
