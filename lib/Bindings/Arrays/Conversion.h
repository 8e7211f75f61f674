/// Copies a tensor where it cannot be used as it is.

#pragma once

#include "Interpreter.h"
#include "mlir-weights/Core/Copy.h"

namespace mlir_weights {

Overflow parseOverflow(nb::handle overflow);

struct ConversionOptions {
  Overflow overflow = Overflow::Raise;
  /// The tensor's name for error messages; null or None if it has none.
  nb::handle name = {};
  int64_t alignment = 1;
  Arena *arena = nullptr;
};

/// "'lm_head.weight'", or "the array" if `name` is null or None.
std::string describeName(nb::handle name);

/// Why `tensor` is not contiguous, native-endian, unpacked and aligned to
/// `alignment`; empty if it is all of those.
std::string getCopyReason(const Tensor &tensor, int64_t alignment);

/// A new contiguous tensor of `type` that holds a window of `decoder`.
Tensor decodeToTensor(const Decoder &decoder, const Window &window,
                      const ElementType &type,
                      const ConversionOptions &options);

/// A new contiguous tensor of `type`. Quantized data is dequantized to its
/// logical shape, unless `type` is `ui8`.
Tensor convertTensor(const Tensor &tensor, const ElementType &type,
                     const ConversionOptions &options = {});

/// `tensor` itself if it has `type` and needs no copy, else a conversion.
Tensor toContiguous(const Tensor &tensor, const ElementType &type,
                    const ConversionOptions &options = {});

} // namespace mlir_weights
