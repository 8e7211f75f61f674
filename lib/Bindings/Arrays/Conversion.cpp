#include "Arrays/Conversion.h"

#include "Arrays/Numpy.h"
#include "mlir-weights/Core/Quantization.h"

#include <cmath>
#include <stdexcept>

namespace mlir_weights {

namespace {

/// Indexed by `Overflow`.
constexpr std::array<const char *, 3> kOverflowNames = {"raise", "saturate",
                                                        "ieee"};

/// `value` is a numpy scalar.
[[noreturn]] void throwUnrepresentable(nb::handle value,
                                       const ElementType &type,
                                       nb::handle name) {
  const double number = nb::cast<double>(nb::float_(value));
  std::string reason = "holds " + type.formatRange() +
                       ". Pass overflow='saturate' to clamp such values";
  if (std::isnan(number))
    reason = "has no NaN. Replace the NaNs";
  else if (type.kind != Kind::Float && number != std::trunc(number))
    reason = "holds only integers. Round the values";
  throw std::invalid_argument(
      "cannot convert " + getStr(value) + " in " + describeName(name) + " to " +
      type.name + ", which " + reason + ", or choose another type.");
}

/// Runs `fill`, which writes `target`, without the GIL.
void fillTensor(const Tensor &target, int64_t bytes, nb::handle name,
                const std::function<void()> &fill) {
  try {
    withoutGil(bytes, fill);
  } catch (const UnrepresentableValue &error) {
    nb::object value = exportNumpy(error.getElement())[nb::tuple()];
    throwUnrepresentable(value, *target.type, name);
  }
}

void convertWithNumpy(const Tensor &source, const Tensor &target,
                      const ConversionOptions &options) {
  nb::object rejected = getCallback(Callback::ConvertWithNumpy)(
      toContiguous(source, *source.type), target,
      kOverflowNames[static_cast<size_t>(options.overflow)],
      options.name ? options.name : nb::handle(Py_None));
  if (!rejected.is_none())
    throwUnrepresentable(rejected, *target.type, options.name);
}

Tensor dequantizeBlocks(const Tensor &tensor, const ElementType &type,
                        const ConversionOptions &options) {
  const Tensor blocks = toContiguous(tensor, *tensor.type);
  const Dims shape = tensor.getLogicalShape();
  if (const BlockKernel *kernel =
          findBlockKernel(tensor.quantization->blockType))
    return decodeToTensor(BlockDecoder(*kernel, blocks.data),
                          {0, shape, getContiguousStrides(shape, 1)}, type,
                          options);
  Tensor target =
      Tensor::allocate(type, shape, options.alignment, options.arena);
  convertWithNumpy(blocks, target, options);
  return target;
}

} // namespace

Overflow parseOverflow(nb::handle overflow) {
  if (overflow.is(INTERNED("raise")))
    return Overflow::Raise;
  for (size_t i = 0; i < kOverflowNames.size(); ++i)
    if (PyUnicode_Check(overflow.ptr()) &&
        fromText(overflow) == kOverflowNames[i])
      return static_cast<Overflow>(i);
  throw std::invalid_argument(
      "overflow= must be 'raise', 'saturate' or 'ieee', got " +
      getRepr(overflow));
}

std::string describeName(nb::handle name) {
  return !name || name.is_none() ? "the array" : getRepr(name);
}

std::string getCopyReason(const Tensor &tensor, int64_t alignment) {
  if (tensor.packed)
    return "its elements are packed, and must each get a byte";
  if (tensor.swapped)
    return "its bytes are swapped (big-endian)";
  if (!tensor.isContiguous()) {
    Dims strides = tensor.strides;
    for (int64_t &stride : strides)
      stride /= tensor.type->size();
    return "it is not C-contiguous (shape " + formatDims(tensor.shape) +
           ", strides " + formatDims(strides) + ")";
  }
  if (!tensor.isAligned(alignment))
    return "it is not aligned to " + std::to_string(alignment) +
           " bytes (its address is " +
           std::to_string(reinterpret_cast<uintptr_t>(tensor.data) %
                          alignment) +
           " past a multiple)";
  return {};
}

Tensor decodeToTensor(const Decoder &decoder, const Window &window,
                      const ElementType &type,
                      const ConversionOptions &options) {
  if (type.kind != Kind::Float)
    return convertTensor(decodeToTensor(decoder, window, getF32Type(), {}),
                         type, options);
  Tensor target =
      Tensor::allocate(type, window.shape, options.alignment, options.arena);
  fillTensor(target, target.getByteCount(), options.name,
             [&] { decodeTensor(decoder, window, target, options.overflow); });
  return target;
}

Tensor convertTensor(const Tensor &tensor, const ElementType &type,
                     const ConversionOptions &options) {
  if (tensor.quantization && tensor.type != &type)
    return dequantizeBlocks(tensor, type, options);
  Tensor target =
      Tensor::allocate(type, tensor.shape, options.alignment, options.arena);
  target.quantization = tensor.quantization;
  if (Conversion::exists(*tensor.type, type))
    fillTensor(target, tensor.getByteCount(), options.name,
               [&] { copyTensor(tensor, target, options.overflow); });
  else
    convertWithNumpy(tensor, target, options);
  return target;
}

Tensor toContiguous(const Tensor &tensor, const ElementType &type,
                    const ConversionOptions &options) {
  tensor.check();
  if (tensor.type == &type && tensor.isContiguous() &&
      getCopyReason(tensor, type.alignment()).empty())
    return tensor;
  return convertTensor(tensor, type, options);
}

} // namespace mlir_weights
