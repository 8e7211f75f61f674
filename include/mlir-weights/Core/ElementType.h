/// The one table of element types, with each type's name in MLIR, numpy and
/// DLPack.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace mlir_weights {

enum class Kind : uint8_t { Bool, Signed, Unsigned, Float, Complex };

/// How a floating-point format encodes infinity and NaN.
enum class Specials : uint8_t {
  None,            ///< Every encoding is a finite number.
  Ieee,            ///< The top exponent holds the infinities and the NaNs.
  NanAllOnes,      ///< No infinity; the largest magnitude is NaN.
  NanNegativeZero, ///< No infinity; the encoding of -0 is NaN.
  Unsigned,        ///< No sign or infinity; all ones is NaN.
  PowersOfTwo,     ///< No sign, zero or mantissa; all ones is NaN.
};

constexpr uint8_t kNoDLPackCode = 0xFF;

struct ElementType {
  const char *name;      ///< The MLIR spelling.
  const char *numpyName; ///< The name in numpy or ml_dtypes.
  Kind kind;
  uint8_t bits;
  uint8_t dlpackCode;
  /// `X` in MLIR's class `XType`: of a float, or of the parts of a complex.
  const char *floatClass = nullptr;
  uint8_t mantissaBits = 0;
  uint16_t bias = 0;
  Specials specials = Specials::Ieee;

  /// Bytes for one element. A sub-byte element takes a whole byte.
  int64_t size() const { return (bits + 7) / 8; }
  int64_t alignment() const {
    return kind == Kind::Complex ? size() / 2 : size();
  }
  bool isInteger() const {
    return kind == Kind::Signed || kind == Kind::Unsigned;
  }
  bool isSubByte() const { return bits < 8; }
  bool is(std::string_view spelling) const { return spelling == name; }
  size_t index() const;

  /// The value of one byte, for types that take one. It is always exact.
  float decode(uint8_t byte) const;
  /// The encoding of the largest finite value of a real float.
  uint64_t getLargestCode() const;
  /// The lowest and highest finite values of a real type, as "-448 to 448".
  std::string formatRange() const;
};

constexpr size_t kNumElementTypes = 35;
extern const std::array<ElementType, kNumElementTypes> kElementTypes;

/// Looks up an MLIR spelling or a numpy name, in any letter case. Null if there
/// is no such type.
const ElementType *findElementType(std::string_view name);
const ElementType *findElementType(uint8_t dlpackCode, uint8_t bits);

const ElementType &getByteType();
const ElementType &getF32Type();

} // namespace mlir_weights
