/// Conversions between number formats, on their bits. They use integer steps
/// and exact floating-point ones only, so neither the CPU nor its rounding and
/// flush-to-zero modes can change a result.

#pragma once

#include "mlir-weights/Core/Kernels.h"

#include <cstdint>
#include <type_traits>

namespace mlir_weights {
namespace {

template <typename B, int Exponent, int Mantissa> struct Ieee {
  using Bits = B;
  static constexpr int kExponent = Exponent;
  static constexpr int kMantissa = Mantissa;
  static constexpr int kWidth = 1 + Exponent + Mantissa;
  static constexpr int kBias = (1 << (Exponent - 1)) - 1;
  static constexpr B kOne = B{1} << Mantissa;
  static constexpr B kMagnitude = (B{1} << (kWidth - 1)) - 1;
  static constexpr B kInfinity = kMagnitude & ~(kOne - 1);
};
using BF16 = Ieee<uint16_t, 8, 7>;
using F16 = Ieee<uint16_t, 5, 10>;
using F32 = Ieee<uint32_t, 8, 23>;
using F64 = Ieee<uint64_t, 11, 52>;

/// The bits of an integer that `To` holds exactly.
template <typename To, typename Int>
typename To::Bits getExactBits(Int integer) {
  auto value =
      static_cast<std::conditional_t<To::kWidth == 32, float, double>>(integer);
  typename To::Bits bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}

template <typename From, typename To>
typename To::Bits widen(typename From::Bits bits) {
  using B = typename To::Bits;
  constexpr int kShift = To::kMantissa - From::kMantissa;
  if constexpr (From::kExponent == To::kExponent) {
    return B{bits} << kShift;
  } else {
    constexpr B kRebias = B{To::kBias - From::kBias} << To::kMantissa;
    constexpr B kScale = B{From::kBias + From::kMantissa - 1} << To::kMantissa;
    B magnitude = B{bits} & From::kMagnitude;
    B sign = (B{bits} ^ magnitude) << (To::kWidth - From::kWidth);
    B normal = (magnitude << kShift) + kRebias;
    normal |= magnitude >= From::kInfinity ? To::kInfinity : 0;
    // Masks, not branches: compilers do not speculate a conversion to float.
    B subnormal = getExactBits<To>(static_cast<int32_t>(magnitude)) - kScale;
    subnormal &= -B{magnitude != 0};
    B isNormal = -B{magnitude >= From::kOne};
    return sign | (normal & isNormal) | (subnormal & ~isNormal);
  }
}

template <typename B> B shiftToNearestEven(B value, B shift) {
  // GCC does not vectorize the shift of a 64-bit constant by a variable.
  if constexpr (sizeof(B) == 8) {
    const B truncated = value >> shift;
    const B remainder = value - (truncated << shift);
    return truncated +
           ((2 * remainder - 1 + (truncated & 1) + (remainder == 0)) >> shift);
  }
  return (value + (B{1} << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

template <typename B> B shiftToOdd(B value, B shift) {
  return (value >> shift) | ((value >> shift << shift) != value);
}

enum class Rounding : uint8_t { NearestEven, Odd };

/// A NaN stays a NaN: it is made quiet, and keeps its sign and top payload.
template <typename From, typename To, Rounding Mode = Rounding::NearestEven>
typename To::Bits narrow(typename From::Bits bits) {
  using B = typename From::Bits;
  constexpr B kShift = From::kMantissa - To::kMantissa;
  constexpr B kQuiet = To::kOne / 2;
  B magnitude = bits & From::kMagnitude;
  bool isNan = magnitude > From::kInfinity;
  if constexpr (From::kExponent == To::kExponent) {
    return isNan ? (bits >> kShift) | kQuiet : shiftToNearestEven(bits, kShift);
  } else {
    // Exponents up to `kRebias` give a subnormal, which has fewer bits.
    constexpr B kRebias = From::kBias - To::kBias;
    B exponent = magnitude >> From::kMantissa;
    B low = exponent < kRebias + 1 ? exponent : kRebias + 1;
    B shift = kShift + kRebias + 1 - low;
    shift = shift < From::kMantissa + 2 ? shift : From::kMantissa + 2;
    B unrounded = magnitude - (low << From::kMantissa) + From::kOne;
    B result = 0;
    B limit = To::kInfinity;
    if constexpr (Mode == Rounding::Odd) {
      result = magnitude != 0 ? shiftToOdd(unrounded, shift) : 0;
      limit -= magnitude < From::kInfinity;
    } else {
      result = shiftToNearestEven(unrounded, shift);
    }
    result = result < limit ? result : limit;
    result |= isNan ? ((magnitude >> kShift) & (To::kOne - 1)) | kQuiet : 0;
    return result | ((bits ^ magnitude) >> (From::kWidth - To::kWidth));
  }
}

template <typename From, typename To, Rounding Mode = Rounding::NearestEven>
typename To::Bits convertFloat(typename From::Bits bits) {
  if constexpr (std::is_same_v<From, To>)
    return bits;
  else if constexpr (From::kWidth > To::kWidth)
    return narrow<From, To, Mode>(bits);
  else if constexpr (From::kWidth < To::kWidth)
    return widen<From, To>(bits);
  else
    return narrow<F32, To>(widen<From, F32>(bits));
}

template <typename Int, typename To, Rounding Mode = Rounding::NearestEven>
typename To::Bits convertInt(Int value) {
  if constexpr (sizeof(Int) <= 2) {
    return convertFloat<F32, To>(getExactBits<F32>(value));
  } else if constexpr (sizeof(Int) == 4) {
    return convertFloat<F64, To, Mode>(getExactBits<F64>(value));
  } else {
    static_assert(To::kWidth < 64, "the sticky bit needs room");
    auto bits = static_cast<uint64_t>(value);
    uint64_t negative = std::is_signed_v<Int> ? bits >> 63 : 0;
    uint64_t magnitude = negative ? -bits : bits;
    // The bits that a double would round away become one sticky bit, so the
    // only rounding is the last one.
    constexpr uint64_t kLow = 0x7FF;
    if (magnitude >> 53)
      magnitude = (magnitude | ((magnitude & kLow) + kLow)) & ~kLow;
    return narrow<F64, To, Mode>(getExactBits<F64>(magnitude) | negative << 63);
  }
}

/// Rounds an f32 to a one-byte float. The result may have `kRejectedCode` set.
template <Format Layout>
uint32_t encodeByteFloat(uint32_t bits, const ByteFloat &format) {
  // Signed comparisons are single instructions on every target.
  const auto magnitude = static_cast<int32_t>(bits & F32::kMagnitude);
  constexpr int32_t kOne = F32::kOne;
  constexpr int32_t kInfinity = F32::kInfinity;
  uint32_t code = 0;
  if constexpr (Layout == Format::PowerOfTwo) {
    // A tie rounds up. The lowest power, code 0, is a subnormal f32.
    // The sum is unsigned, as that of a NaN would overflow an int32_t.
    code = magnitude < kOne / 4 * 3
               ? 0
               : (static_cast<uint32_t>(magnitude) + kOne / 2) / kOne;
  } else {
    // Exponents below that of the smallest normal give fewer bits.
    const auto normal = static_cast<int32_t>(F32::kBias + 1 - format.bias);
    const int32_t exponent = magnitude >> F32::kMantissa;
    const int32_t low = exponent < normal ? exponent : normal;
    int32_t shift = F32::kMantissa - format.mantissaBits + normal - low;
    shift = shift < F32::kMantissa + 2 ? shift : F32::kMantissa + 2;
    code = shiftToNearestEven<uint32_t>(magnitude - low * kOne + kOne, shift);
  }
  code = static_cast<int32_t>(code) > static_cast<int32_t>(format.largestCode)
             ? format.overflowCode
             : code;
  code = magnitude == kInfinity ? format.infinityCode : code;
  if constexpr (Layout == Format::PowerOfTwo)
    code = static_cast<int32_t>(bits) <= 0 ? format.nonPositiveCode : code;
  else if constexpr (Layout == Format::UnsignedByteFloat)
    code = bits > ~F32::kMagnitude ? format.nonPositiveCode : code;
  code = magnitude > kInfinity ? format.nanCode : code;
  if constexpr (Layout == Format::ByteFloat) {
    // Without a negative zero, neither zero nor NaN has a sign.
    const uint32_t sign = bits >> 31 << format.signShift;
    code ^= ((code & 0x7F) | format.hasNegativeZero) != 0 ? sign : 0;
  }
  return code;
}

/// The f32 bits of a signed one-byte float that has no infinity and has a
/// negative zero.
inline uint32_t decodeByteFloat(uint32_t byte, const ByteFloat &format) {
  const uint32_t shift = F32::kMantissa - format.mantissaBits;
  const auto magnitude =
      static_cast<int32_t>(byte & ((1U << format.signShift) - 1));
  const uint32_t normal =
      (magnitude << shift) + (F32::kBias - format.bias) * F32::kOne;
  const int32_t subnormal = getExactBits<F32>(magnitude) -
                            (format.bias + format.mantissaBits - 1) * F32::kOne;
  // Masks, not branches: compilers do not speculate a conversion to float.
  const uint32_t isNormal = -uint32_t{magnitude >= 1 << format.mantissaBits};
  uint32_t bits =
      (normal & isNormal) | ((subnormal > 0 ? subnormal : 0) & ~isNormal);
  bits = magnitude > static_cast<int32_t>(format.largestCode)
             ? F32::kInfinity | F32::kOne / 2
             : bits;
  return bits | byte >> format.signShift << 31;
}

} // namespace
} // namespace mlir_weights
