/// The strided-copy engine, and the other whole passes over a tensor.

#pragma once

#include "mlir-weights/Core/Decoder.h"
#include "mlir-weights/Core/Kernels.h"
#include "mlir-weights/Core/Tensor.h"

namespace mlir_weights {

/// Fills a newly allocated `target` of the same shape, in one pass.
/// `Conversion::exists` must hold for the two types. Throws
/// `UnrepresentableValue`.
void copyTensor(const Tensor &source, Tensor &target, Overflow overflow);

/// A strided view of the elements of a `Decoder`, in units of elements.
struct Window {
  int64_t offset;
  Dims shape, strides;
};

/// As `copyTensor`, from a window of `decoder` to a `target` of a float type.
void decodeTensor(const Decoder &decoder, const Window &window, Tensor &target,
                  Overflow overflow);

/// The largest of `element & mask` in a contiguous tensor of 1- or 2-byte
/// elements.
unsigned findLargestBits(const Tensor &tensor, unsigned mask);

/// Throws unless `digits` are pairs of hexadecimal digits.
Tensor decodeHex(std::string_view digits);

/// Packs contiguous 1-, 2- or 4-bit elements into bytes, lowest bits first.
Tensor packTensor(const Tensor &tensor);

} // namespace mlir_weights
