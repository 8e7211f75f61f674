#include "mlir-weights/Core/ElementType.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdio>
#include <limits>

namespace mlir_weights {

using S = Specials;

// Searches are linear, so the common types come first. Signed integers are
// signless in MLIR, but for int1, whose `i1` is taken by bool.
// clang-format off
const std::array<ElementType, kNumElementTypes> kElementTypes = {{
  {"bf16",          "bfloat16",           Kind::Float,    16,  4,  "BF16", 7, 127},
  {"f32",           "float32",            Kind::Float,    32,  2,  "F32", 23, 127},
  {"f16",           "float16",            Kind::Float,    16,  2,  "F16", 10, 15},
  {"f64",           "float64",            Kind::Float,    64,  2,  "F64", 52, 1023},
  {"ui8",           "uint8",              Kind::Unsigned, 8,   1},
  {"i8",            "int8",               Kind::Signed,   8,   0},
  {"i64",           "int64",              Kind::Signed,   64,  0},
  {"i32",           "int32",              Kind::Signed,   32,  0},
  {"i16",           "int16",              Kind::Signed,   16,  0},
  {"i1",            "bool",               Kind::Bool,     1,   6},
  {"ui16",          "uint16",             Kind::Unsigned, 16,  1},
  {"ui32",          "uint32",             Kind::Unsigned, 32,  1},
  {"ui64",          "uint64",             Kind::Unsigned, 64,  1},
  {"f8E4M3FN",      "float8_e4m3fn",      Kind::Float,    8,   10, "Float8E4M3FN", 3, 7, S::NanAllOnes},
  {"f8E5M2",        "float8_e5m2",        Kind::Float,    8,   12, "Float8E5M2", 2, 15},
  {"f8E4M3FNUZ",    "float8_e4m3fnuz",    Kind::Float,    8,   11, "Float8E4M3FNUZ", 3, 8, S::NanNegativeZero},
  {"f8E5M2FNUZ",    "float8_e5m2fnuz",    Kind::Float,    8,   13, "Float8E5M2FNUZ", 2, 16, S::NanNegativeZero},
  {"f8E4M3B11FNUZ", "float8_e4m3b11fnuz", Kind::Float,    8,   9,  "Float8E4M3B11FNUZ", 3, 11, S::NanNegativeZero},
  {"f8E4M3",        "float8_e4m3",        Kind::Float,    8,   8,  "Float8E4M3", 3, 7},
  {"f8E3M4",        "float8_e3m4",        Kind::Float,    8,   7,  "Float8E3M4", 4, 3},
  {"f8E8M0FNU",     "float8_e8m0fnu",     Kind::Float,    8,   14, "Float8E8M0FNU", 0, 127, S::PowersOfTwo},
  {"f8E5M3FNU",     "float8_e5m3fnu",     Kind::Float,    8,   kNoDLPackCode, "Float8E5M3FNU", 3, 15, S::Unsigned},
  {"f6E2M3FN",      "float6_e2m3fn",      Kind::Float,    6,   15, "Float6E2M3FN", 3, 1, S::None},
  {"f6E3M2FN",      "float6_e3m2fn",      Kind::Float,    6,   16, "Float6E3M2FN", 2, 3, S::None},
  {"f4E2M1FN",      "float4_e2m1fn",      Kind::Float,    4,   17, "Float4E2M1FN", 1, 1, S::None},
  {"i4",            "int4",               Kind::Signed,   4,   0},
  {"ui4",           "uint4",              Kind::Unsigned, 4,   1},
  {"i2",            "int2",               Kind::Signed,   2,   0},
  {"ui2",           "uint2",              Kind::Unsigned, 2,   1},
  {"si1",           "int1",               Kind::Signed,   1,   0},
  {"ui1",           "uint1",              Kind::Unsigned, 1,   1},
  {"complex<f32>",  "complex64",          Kind::Complex,  64,  5,  "F32"},
  {"complex<f64>",  "complex128",         Kind::Complex,  128, 5,  "F64"},
  {"complex<f16>",  "complex32",          Kind::Complex,  32,  5,  "F16"},
  {"complex<bf16>", "bcomplex32",         Kind::Complex,  32,  18, "BF16"},
}};
// clang-format on

size_t ElementType::index() const { return this - kElementTypes.data(); }

float ElementType::decode(uint8_t byte) const {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  if (kind == Kind::Bool)
    return byte ? 1 : 0;
  int signBit = 1 << (specials == S::Unsigned ? bits : bits - 1);
  int magnitude = byte & (signBit - 1);
  if (kind == Kind::Signed)
    return static_cast<float>(magnitude - (byte & signBit));
  if (kind == Kind::Unsigned)
    return static_cast<float>(magnitude + (byte & signBit));
  if (specials == S::PowersOfTwo) {
    // Computing the subnormal would depend on the thread's flush-to-zero mode.
    if (byte == 0)
      return 0x1p-127F;
    return byte == 0xFF ? kNan : std::ldexp(1.0F, byte - bias);
  }

  int exponent = magnitude >> mantissaBits;
  int mantissa = magnitude & ((1 << mantissaBits) - 1);
  float value = 0;
  if (specials == S::Ieee && exponent == (signBit - 1) >> mantissaBits)
    value = mantissa ? kNan : std::numeric_limits<float>::infinity();
  else if (((specials == S::NanAllOnes || specials == S::Unsigned) &&
            magnitude == signBit - 1) ||
           (specials == S::NanNegativeZero && byte == signBit))
    value = kNan;
  else if (exponent == 0)
    value = std::ldexp(static_cast<float>(mantissa), 1 - bias - mantissaBits);
  else
    value = std::ldexp(static_cast<float>(mantissa + (1 << mantissaBits)),
                       exponent - bias - mantissaBits);
  return byte & signBit ? -value : value;
}

uint64_t ElementType::getLargestCode() const {
  const uint64_t allOnes = (uint64_t{1} << (bits - 1)) - 1;
  switch (specials) {
  case S::Ieee:
    return allOnes - (uint64_t{1} << mantissaBits);
  case S::NanAllOnes:
    return allOnes - 1;
  case S::Unsigned:
  case S::PowersOfTwo:
    return 2 * allOnes;
  default:
    return allOnes;
  }
}

std::string ElementType::formatRange() const {
  if (kind != Kind::Float) {
    const uint64_t half = uint64_t{1} << (bits - 1);
    if (kind == Kind::Signed)
      return "-" + std::to_string(half) + " to " + std::to_string(half - 1);
    return "0 to " + std::to_string(half + (half - 1));
  }
  const uint64_t one = uint64_t{1} << mantissaBits;
  const uint64_t code = getLargestCode();
  const double highest =
      std::ldexp(static_cast<double>(one + code % one),
                 static_cast<int>(code / one) - bias - mantissaBits);
  const bool isUnsigned = specials == S::Unsigned || specials == S::PowersOfTwo;
  char text[64];
  std::snprintf(text, sizeof text, "%g to %g",
                isUnsigned ? decode(0) : -highest, highest);
  return text;
}

const ElementType *findElementType(std::string_view name) {
  if (name == "index")
    name = "i64";
  else if (name.substr(0, 2) == "si" && name != "si1")
    name.remove_prefix(1);
  auto matches = [&](std::string_view known) {
    return std::equal(known.begin(), known.end(), name.begin(), name.end(),
                      [](uint8_t a, uint8_t b) {
                        return std::tolower(a) == std::tolower(b);
                      });
  };
  for (const ElementType &type : kElementTypes)
    if (matches(type.name) || matches(type.numpyName))
      return &type;
  return nullptr;
}

const ElementType *findElementType(uint8_t dlpackCode, uint8_t bits) {
  // DLPack counts the byte that a bool takes.
  for (const ElementType &type : kElementTypes)
    if (type.dlpackCode == dlpackCode &&
        (type.kind == Kind::Bool ? 8 : type.bits) == bits)
      return &type;
  return nullptr;
}

const ElementType &getF32Type() {
  static const ElementType &type = *findElementType("f32");
  return type;
}

const ElementType &getByteType() {
  static const ElementType &type = *findElementType("ui8");
  return type;
}

} // namespace mlir_weights
