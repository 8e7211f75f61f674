#include "mlir-weights/Core/Conversion.h"

#include <algorithm>
#include <cstring>

namespace mlir_weights {
namespace {

Format getFormat(const ElementType &type) {
  auto selectBySize = [&](Format two, Format four, Format eight) {
    if (type.size() == 2)
      return two;
    return type.size() == 4 ? four : eight;
  };
  if (type.size() == 1 && type.kind == Kind::Float) {
    if (type.specials == Specials::PowersOfTwo)
      return Format::PowerOfTwo;
    return type.specials == Specials::Unsigned ? Format::UnsignedByteFloat
                                               : Format::ByteFloat;
  }
  if (type.size() == 1 || type.kind == Kind::Complex)
    return Format::Other;
  if (type.kind == Kind::Signed)
    return selectBySize(Format::I16, Format::I32, Format::I64);
  if (type.kind == Kind::Unsigned)
    return selectBySize(Format::U16, Format::U32, Format::U64);
  return selectBySize(type.mantissaBits == 7 ? Format::BF16 : Format::F16,
                      Format::F32, Format::F64);
}

const std::array<float, 256> &getByteValues(const ElementType &type) {
  static std::array<std::array<float, 256>, kNumElementTypes> tables;
  [[maybe_unused]] static const bool initialized = [] {
    for (const ElementType &each : kElementTypes)
      for (int byte = 0; each.size() == 1 && byte < 256; ++byte)
        tables[each.index()][byte] = each.decode(byte);
    return true;
  }();
  return tables[type.index()];
}

/// The layout of a one-byte float, and the codes that `overflow` selects for
/// out-of-range values.
ByteFloat describeByteFloat(const ElementType &type, Overflow overflow) {
  const bool hasNan = type.specials != Specials::None;
  const bool hasInfinity = type.specials == Specials::Ieee;
  const uint32_t rejected = overflow == Overflow::Ieee ? 0 : kRejectedCode;
  ByteFloat format = {};
  format.mantissaBits = type.mantissaBits;
  format.bias = type.bias;
  format.signShift = type.bits - 1;
  format.hasNegativeZero = type.specials != Specials::NanNegativeZero;
  format.largestCode = type.getLargestCode();
  // The code after the largest is infinity, or else NaN.
  const uint32_t nextCode = format.largestCode + 1;
  auto selectCode = [&](uint32_t saturated, uint32_t unchecked) {
    return overflow == Overflow::Saturate ? saturated : unchecked | rejected;
  };
  format.overflowCode =
      selectCode(format.largestCode, hasNan ? nextCode : format.largestCode);
  format.infinityCode = hasInfinity ? nextCode : format.overflowCode;
  format.nonPositiveCode = selectCode(0, nextCode);
  if (hasInfinity)
    format.nanCode = nextCode | 1U << (type.mantissaBits - 1);
  else
    format.nanCode = hasNan ? nextCode : nextCode | rejected;
  return format;
}

} // namespace

UnrepresentableValue::UnrepresentableValue(const ElementType &type,
                                           const char *address)
    : std::range_error("a value is outside the range of the target type"),
      type(&type) {
  std::memcpy(&bits, address, type.size());
}

Tensor UnrepresentableValue::getElement() const {
  Tensor element = Tensor::allocate(*type, {});
  std::memcpy(element.data, &bits, type->size());
  return element;
}

bool Conversion::exists(const ElementType &from, const ElementType &to) {
  if (&from == &to)
    return true;
  if (from.kind == Kind::Complex || to.kind != Kind::Float)
    return false;
  return from.size() == 1 || to.size() == 1 ||
         getKernels().getConvert(getFormat(from), getFormat(to));
}

Conversion::Conversion(const ElementType &from, const ElementType &to,
                       Overflow overflow)
    : from(from), to(to) {
  const Kernels &kernels = getKernels();
  parameters.overflow = overflow;
  if (&from == &to) {
    if (to.kind == Kind::Bool)
      kernel = kernels.normalizeBools;
    else
      kernel = to.isSubByte() ? kernels.maskBytes : kernels.getCopy(to.size());
    parameters.mask = to.isSubByte() ? (1U << to.bits) - 1 : 0xFF;
    return;
  }
  if (to.size() == 1)
    parameters.byteFloat = describeByteFloat(to, overflow);
  if (from.size() == 1) {
    selectByteKernels();
    return;
  }
  kernel = kernels.getConvert(getFormat(from), getFormat(to));
  if (!kernel) {
    widenKernel = kernels.getConvert(getFormat(from), Format::OddF32);
    kernel = kernels.getConvert(Format::F32, getFormat(to));
  }
}

void Conversion::selectByteKernels() {
  const Kernels &kernels = getKernels();
  const Format target = getFormat(to);
  // Arithmetic is faster than a table for the codes of quantized weights.
  if (target == Format::F32 && from.isInteger()) {
    parameters.mask = (1U << from.bits) - 1;
    if (from.kind == Kind::Unsigned || from.bits == 8) {
      kernel = kernels.getConvert(
          from.kind == Kind::Signed ? Format::I8 : Format::U8, target);
      return;
    }
  } else if (target == Format::F32 && (from.specials == Specials::None ||
                                       from.specials == Specials::NanAllOnes)) {
    parameters.byteFloat = describeByteFloat(from, Overflow::Ieee);
    kernel = kernels.getConvert(Format::ByteFloat, target);
    return;
  }
  const std::array<float, 256> &values = getByteValues(from);
  kernel = kernels.getConvert(Format::F32, target);
  if (tryConvert(Rows::fromRun(values.data(), parameters.table, 256))) {
    kernel = kernels.getLookup(to.size());
  } else {
    // Some byte is rejected, so each element must be checked.
    std::memcpy(parameters.table, values.data(), sizeof values);
    widenKernel = kernels.getLookup(sizeof(float));
  }
}

void Conversion::operator()(const void *source, void *target,
                            int64_t count) const {
  (*this)(Rows::fromRun(source, target, count));
}

bool Conversion::tryConvert(Rows rows) const {
  if (!widenKernel)
    return kernel(rows, parameters);
  constexpr int64_t kStep = 1024;
  alignas(64) float widened[kStep];
  for (int64_t row = 0; row < rows.count; ++row) {
    const char *source = rows.source + rows.sourceOffsets[row];
    char *target = rows.target + rows.targetOffsets[row];
    for (int64_t i = 0; i < rows.length; i += kStep) {
      int64_t count = std::min(kStep, rows.length - i);
      widenKernel(Rows::fromRun(source + i * from.size(), widened, count),
                  parameters);
      if (!kernel(Rows::fromRun(widened, target + i * to.size(), count),
                  parameters))
        return false;
    }
  }
  return true;
}

void Conversion::throwFirstRejected(const Rows &rows) const {
  for (int64_t row = 0; row < rows.count; ++row) {
    for (int64_t i = 0; i < rows.length; ++i) {
      const char *element =
          rows.source + rows.sourceOffsets[row] + i * from.size();
      uint64_t result = 0;
      if (!tryConvert(Rows::fromRun(element, &result, 1)))
        throw UnrepresentableValue(from, element);
    }
  }
  throw std::runtime_error("the source was modified during its conversion");
}

} // namespace mlir_weights
