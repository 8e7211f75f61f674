/// The kernels that convert rows between number formats.

#pragma once

#include "Loops.h"
#include "Rounding.h"

#ifdef __AVX2__
#include "RoundingAvx2.h"
#endif

namespace mlir_weights {
namespace {

/// `From` is an `Ieee` format or an integer type.
template <typename From, bool = std::is_integral_v<From>> struct Source {
  using Bits = typename From::Bits;
  template <typename To, Rounding Mode = Rounding::NearestEven>
  static typename To::Bits convert(Bits bits) {
    return convertFloat<From, To, Mode>(bits);
  }
  static bool isFinite(Bits bits) {
    return (bits & From::kMagnitude) < From::kInfinity;
  }
  template <typename To>
  static constexpr bool kCanOverflow = From::kExponent > To::kExponent;
};

template <typename Int> struct Source<Int, true> {
  using Bits = Int;
  template <typename To, Rounding Mode = Rounding::NearestEven>
  static typename To::Bits convert(Int value) {
    return convertInt<Int, To, Mode>(value);
  }
  static bool isFinite(Int /*value*/) { return true; }
  template <typename To>
  static constexpr bool kCanOverflow =
      8 * sizeof(Int) - std::is_signed_v<Int> > To::kBias;
};

/// Saturates each finite value that overflows. Returns whether there was one.
template <typename From, typename To> bool saturateRows(const Rows &rows) {
  using In = typename Source<From>::Bits;
  using Out = typename To::Bits;
  return mapRowsWithFlags<In, Out>(rows, [](In value, Out &flags) -> Out {
    Out result = Source<From>::template convert<To>(value);
    Out overflowed = Out{(result & To::kMagnitude) == To::kInfinity} &
                     Out{Source<From>::isFinite(value)};
    flags |= overflowed;
    return result - overflowed;
  });
}

/// Converts with IEEE overflow. Returns whether a result is infinite or NaN.
template <typename From, typename To>
bool convertAndFindNonFinite(const Rows &rows) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<To, F16> &&
                (std::is_same_v<From, F32> || std::is_same_v<From, BF16>))
    if (rows.length >= kAvx2Step)
      return roundRowsAvx2<From, To>(rows);
#endif
  using In = typename Source<From>::Bits;
  using Out = typename To::Bits;
  // Adding one to the exponent of infinity or NaN carries into the sign bit.
  Out carries = mapRowsWithFlags<In, Out>(rows, [](In value, Out &flags) {
    Out result = Source<From>::template convert<To>(value);
    flags |= (result & To::kMagnitude) + To::kOne;
    return result;
  });
  return carries > To::kMagnitude;
}

template <typename From, typename To> void convertUnchecked(const Rows &rows) {
#ifdef __AVX2__
  // With AVX-512, the portable loop from f32 is the faster one.
  if constexpr (std::is_same_v<To, BF16> &&
                (std::is_same_v<From, F16> ||
                 (std::is_same_v<From, F32> && KERNELS_WIDTH == 32)))
    if (rows.length >= kAvx2Step && !roundRowsAvx2<From, To>(rows))
      return;
#endif
  using In = typename Source<From>::Bits;
  mapRows<In>(
      rows, [](In value) { return Source<From>::template convert<To>(value); });
}

template <typename From, typename To>
bool convertRows(const Rows &rows, const KernelParameters &parameters) {
  const bool saturates = parameters.overflow == Overflow::Saturate;
  if constexpr (Source<From>::template kCanOverflow<To>) {
    // Only rows with a result that is not finite need the exact check.
    if (convertAndFindNonFinite<From, To>(rows) &&
        parameters.overflow != Overflow::Ieee)
      return !saturateRows<From, To>(rows) || saturates;
  } else if constexpr (std::is_same_v<From, F32> && std::is_same_v<To, BF16>) {
    // The top of the range of f32 rounds to a bf16 infinity without an error.
    if (saturates)
      saturateRows<From, To>(rows);
    else
      convertUnchecked<From, To>(rows);
  } else {
    convertUnchecked<From, To>(rows);
  }
  return true;
}

template <typename From>
bool convertRowsToOdd(const Rows &rows, const KernelParameters & /*unused*/) {
  using In = typename Source<From>::Bits;
  return mapRows<In>(rows, [](In value) {
    return Source<From>::template convert<F32, Rounding::Odd>(value);
  });
}

template <typename From, Format Layout>
bool encodeByteFloats(const Rows &rows, const KernelParameters &parameters) {
  using In = typename From::Bits;
#ifdef __AVX2__
  if (const ByteFloat &format = parameters.byteFloat;
      Layout == Format::ByteFloat && format.hasNegativeZero &&
      format.mantissaBits <= 3 && rows.length >= kAvx2Step &&
      !encodeByteFloatsAvx2<From>(rows, format))
    return true;
#endif
  auto encode = [format = parameters.byteFloat](In bits, uint32_t &flags) {
    uint32_t code =
        encodeByteFloat<Layout>(convertFloat<From, F32>(bits), format);
    flags |= code;
    return static_cast<uint8_t>(code);
  };
  return mapRowsWithFlags<In, uint32_t>(rows, encode) < kRejectedCode;
}

inline bool decodeByteFloats(const Rows &rows,
                             const KernelParameters &parameters) {
#ifdef __AVX2__
  if (rows.length >= kAvx2Step) {
    decodeByteFloatsAvx2(rows, parameters.byteFloat);
    return true;
  }
#endif
  return mapRows<uint8_t>(rows, [format = parameters.byteFloat](uint8_t byte) {
    return decodeByteFloat(byte, format);
  });
}

inline bool decodeUnsignedBytes(const Rows &rows,
                                const KernelParameters &parameters) {
  return mapRows<uint8_t>(rows, [mask = parameters.mask](uint8_t byte) {
    return static_cast<float>(byte & mask);
  });
}

/// The kernel from a source of two or more bytes to a format of as many.
template <typename From> RowKernel getWideConvert(Format to) {
  switch (to) {
  case Format::BF16:
    return convertRows<From, BF16>;
  case Format::F16:
    return convertRows<From, F16>;
  case Format::F32:
    return convertRows<From, F32>;
  case Format::OddF32:
    return convertRowsToOdd<From>;
  case Format::F64:
    if constexpr (!std::is_integral_v<From> || sizeof(From) < 8)
      return convertRows<From, F64>;
    return nullptr;
  default:
    return nullptr;
  }
}

inline RowKernel getConvert(Format from, Format to) {
  switch (from) {
  case Format::BF16:
    if (to == Format::ByteFloat)
      return encodeByteFloats<BF16, Format::ByteFloat>;
    return getWideConvert<BF16>(to);
  case Format::F32:
    if (to == Format::ByteFloat)
      return encodeByteFloats<F32, Format::ByteFloat>;
    if (to == Format::UnsignedByteFloat)
      return encodeByteFloats<F32, Format::UnsignedByteFloat>;
    if (to == Format::PowerOfTwo)
      return encodeByteFloats<F32, Format::PowerOfTwo>;
    return getWideConvert<F32>(to);
  case Format::F16:
    return getWideConvert<F16>(to);
  case Format::F64:
    return getWideConvert<F64>(to);
  case Format::I16:
    return getWideConvert<int16_t>(to);
  case Format::U16:
    return getWideConvert<uint16_t>(to);
  case Format::I32:
    return getWideConvert<int32_t>(to);
  case Format::U32:
    return getWideConvert<uint32_t>(to);
  case Format::I64:
    return getWideConvert<int64_t>(to);
  case Format::U64:
    return getWideConvert<uint64_t>(to);
  case Format::I8:
    return to == Format::F32 ? convertRows<int8_t, F32> : nullptr;
  case Format::U8:
    return to == Format::F32 ? decodeUnsignedBytes : nullptr;
  case Format::ByteFloat:
    return to == Format::F32 ? decodeByteFloats : nullptr;
  default:
    return nullptr;
  }
}

} // namespace
} // namespace mlir_weights
