/// The layouts of GGUF blocks. Each `unpack` splits a block into integer codes
/// and, for each group of `kGroup` codes, a scale and possibly an offset. An
/// element is `(code - kZeroPoint) * scale + offset`.

#pragma once

#include "Loops.h"
#include "Rounding.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace mlir_weights {
namespace {

template <int Elements, int Bytes, int Group, int ZeroPoint,
          bool HasOffset = false>
struct BlockLayout {
  static constexpr int kElements = Elements;
  static constexpr int kBytes = Bytes;
  static constexpr int kGroup = Group;
  static constexpr int kZeroPoint = ZeroPoint;
  static constexpr bool kHasOffset = HasOffset;
};

struct UnpackedBlock {
  uint8_t *codes;
  float *scales, *offsets;
};

inline float loadHalf(const uint8_t *address) {
#ifdef __F16C__
  return _cvtsh_ss(load<uint16_t>(address));
#else
  const uint32_t bits = widen<F16, F32>(load<uint16_t>(address));
  return load<float>(&bits);
#endif
}

using ByteVector = uint8_t __attribute__((vector_size(16)));
using WordVector = uint64_t __attribute__((vector_size(16)));

/// GGUF packs fields of `Bits` bits in planes: each run of `Run` bytes holds
/// one element in the lowest field of each byte, then the next `Run` elements
/// in the second field, and so on. Returns the 16 elements from `first`.
template <int Bits, int Run>
ByteVector loadFields(const uint8_t *bytes, int first) {
  constexpr int kPlanes = 8 / Bits;
  const auto run =
      load<ByteVector>(bytes + first / (Run * kPlanes) * Run + first % Run);
  // x86 has no shift of bytes, and the mask removes the bits that cross them.
  const WordVector shifted =
      load<WordVector>(&run) >> (first / Run % kPlanes * Bits);
  constexpr uint8_t kMask = (1 << Bits) - 1;
  return load<ByteVector>(&shifted) & kMask;
}

/// The same packing, for one scale.
template <int Bits, int Run> int loadField(const uint8_t *bytes, int index) {
  constexpr int kPlanes = 8 / Bits;
  const int byte = bytes[index / (Run * kPlanes) * Run + index % Run];
  return (byte >> (index / Run % kPlanes * Bits)) & ((1 << Bits) - 1);
}

/// The 16 consecutive bits from `first`, each as 0 or 1.
inline ByteVector loadBits(const uint8_t *bytes, int first) {
  constexpr uint64_t kEachByte = 0x0101010101010101;
  const WordVector repeated = {bytes[first / 8] * kEachByte,
                               bytes[first / 8 + 1] * kEachByte};
  const WordVector selected = repeated & 0x8040201008040201;
  const auto isSet = load<ByteVector>(&selected) != 0;
  return load<ByteVector>(&isSet) & 1;
}

/// Maps indices below 16 through `table`.
inline ByteVector lookupCodes(const int8_t (&table)[16], ByteVector indices) {
#ifdef __AVX2__
  const __m128i codes =
      _mm_shuffle_epi8(load<__m128i>(table), load<__m128i>(&indices));
  return load<ByteVector>(&codes);
#else
  for (int i = 0; i < 16; ++i)
    indices[i] = table[indices[i]];
  return indices;
#endif
}

/// Stores `getCodes(first)` for each 16 of `Count` codes.
template <int Count, typename Function>
void storeCodes(uint8_t *codes, Function getCodes) {
#pragma GCC unroll 16
  for (int first = 0; first < Count; first += 16)
    store<ByteVector>(codes + first, getCodes(first));
}

/// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, an offset if asymmetric, the fifth bits
/// if any, and the low four bits.
template <int Bits, bool HasOffset>
struct LegacyBlock : BlockLayout<32, 2 + 2 * HasOffset + 4 * Bits, 32,
                                 HasOffset ? 0 : 1 << (Bits - 1), HasOffset> {
  static void unpack(const uint8_t *block, UnpackedBlock output) {
    output.scales[0] = loadHalf(block);
    if constexpr (HasOffset)
      output.offsets[0] = loadHalf(block + 2);
    const uint8_t *data = block + 2 + 2 * HasOffset;
    storeCodes<32>(output.codes, [data](int i) {
      if constexpr (Bits == 4)
        return loadFields<4, 16>(data, i);
      else
        return loadFields<4, 16>(data + 4, i) | loadBits(data, i) << 4;
    });
  }
};

struct Q8Block : BlockLayout<32, 34, 32, 0> {
  static void unpack(const uint8_t *block, UnpackedBlock output) {
    output.scales[0] = loadHalf(block);
    __builtin_memcpy(output.codes, block + 2, kElements);
  }
};

struct Q2KBlock : BlockLayout<256, 84, 16, 0, true> {
  static void unpack(const uint8_t *block, UnpackedBlock output) {
    const float scale = loadHalf(block + 80);
    const float minimum = loadHalf(block + 82);
    const auto factors = load<ByteVector>(block);
    for (int i = 0; i < 16; ++i) {
      output.scales[i] = scale * (factors[i] & 15);
      output.offsets[i] = -(minimum * (factors[i] >> 4));
    }
    storeCodes<256>(output.codes, [block](int i) {
      return loadFields<2, 32>(block + 16, i);
    });
  }
};

struct Q3KBlock : BlockLayout<256, 110, 16, 4> {
  static void unpack(const uint8_t *block, UnpackedBlock output) {
    const float scale = loadHalf(block + 108);
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i)
      output.scales[i] = scale * ((loadField<4, 8>(block + 96, i) |
                                   loadField<2, 4>(block + 104, i) << 4) -
                                  32);
    storeCodes<256>(output.codes, [block](int i) {
      return loadFields<2, 32>(block + 32, i) | loadFields<1, 32>(block, i)
                                                    << 2;
    });
  }
};

/// Q4_K and Q5_K: a scale and a minimum, a 6-bit factor of both for each group,
/// the fifth bits if any, and the low four bits.
template <int Bits>
struct Q45KBlock : BlockLayout<256, 16 + 32 * Bits, 32, 0, true> {
  static void unpack(const uint8_t *block, UnpackedBlock output) {
    // The first four factors have a byte each. The top bits of those bytes and
    // one nibble form each of the other four.
    const auto nibbles = load<uint32_t>(block + 12);
    auto unpackFactors = [&](int index, float unit, float *results) {
      const auto bytes = load<uint32_t>(block + 4 + 4 * index);
      const uint64_t upper =
          ((nibbles >> 4 * index) & 0x0F0F0F0F) | ((bytes >> 2) & 0x30303030);
      uint8_t factors[8];
      store<uint64_t>(factors, (bytes & 0x3F3F3F3F) | upper << 32);
      for (int i = 0; i < 8; ++i)
        results[i] = unit * factors[i];
    };
    unpackFactors(0, loadHalf(block), output.scales);
    unpackFactors(1, -loadHalf(block + 2), output.offsets);
    storeCodes<256>(output.codes, [data = block + 16](int i) {
      if constexpr (Bits == 4)
        return loadFields<4, 32>(data, i);
      else
        return loadFields<4, 32>(data + 32, i) | loadFields<1, 32>(data, i)
                                                     << 4;
    });
  }
};

struct Q6KBlock : BlockLayout<256, 210, 16, 32> {
  static void unpack(const uint8_t *block, UnpackedBlock output) {
    const float scale = loadHalf(block + 208);
    const auto factors = load<ByteVector>(block + 192);
    for (int i = 0; i < 16; ++i)
      output.scales[i] = scale * static_cast<int8_t>(factors[i]);
    storeCodes<256>(output.codes, [block](int i) {
      return loadFields<4, 64>(block, i) | loadFields<2, 32>(block + 128, i)
                                               << 4;
    });
  }
};

constexpr int8_t kNonLinearCodes[16] = {
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

template <int Count>
void storeTableCodes(uint8_t *codes, const int8_t (&table)[16],
                     const uint8_t *nibbles) {
  storeCodes<Count>(codes, [&](int i) {
    return lookupCodes(table, loadFields<4, 16>(nibbles, i));
  });
}

struct Iq4NlBlock : BlockLayout<32, 18, 32, 0> {
  static void unpack(const uint8_t *block, UnpackedBlock output) {
    output.scales[0] = loadHalf(block);
    storeTableCodes<32>(output.codes, kNonLinearCodes, block + 2);
  }
};

struct Iq4XsBlock : BlockLayout<256, 136, 32, 0> {
  static void unpack(const uint8_t *block, UnpackedBlock output) {
    const float scale = loadHalf(block);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i)
      output.scales[i] = scale * ((loadField<4, 1>(block + 4, i) |
                                   loadField<2, 1>(block + 2, i) << 4) -
                                  32);
    storeTableCodes<256>(output.codes, kNonLinearCodes, block + 8);
  }
};

/// The codes are twice the E2M1 values, so the scale is 2^(exponent - 128).
/// Unlike E2M1 and E8M0, it has no negative zero and no NaN.
struct Mxfp4Block : BlockLayout<32, 17, 32, 0> {
  static void unpack(const uint8_t *block, UnpackedBlock output) {
    static constexpr int8_t kCodes[16] = {0, 1,  2,  3,  4,  6,  8,  12,
                                          0, -1, -2, -3, -4, -6, -8, -12};
    const uint32_t exponent = block[0];
    store<uint32_t>(output.scales, exponent < 2 ? F32::kOne / 4 << exponent
                                                : (exponent - 1) * F32::kOne);
    storeTableCodes<32>(output.codes, kCodes, block + 1);
  }
};

} // namespace
} // namespace mlir_weights
