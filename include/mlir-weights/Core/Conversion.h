/// Chooses the kernels that turn one element type into another.

#pragma once

#include "mlir-weights/Core/Kernels.h"
#include "mlir-weights/Core/Tensor.h"

#include <stdexcept>

namespace mlir_weights {

/// A source element that the target type cannot represent.
class UnrepresentableValue : public std::range_error {
public:
  UnrepresentableValue(const ElementType &type, const char *address);

  /// The element, as a tensor of rank 0.
  Tensor getElement() const;

private:
  const ElementType *type;
  uint64_t bits = 0;
};

class Conversion {
public:
  /// Between equal types this is a copy that clears unused bits.
  Conversion(const ElementType &from, const ElementType &to,
             Overflow overflow = Overflow::Ieee);

  static bool exists(const ElementType &from, const ElementType &to);

  /// Throws `UnrepresentableValue`.
  void operator()(Rows rows) const {
    if (!tryConvert(rows))
      throwFirstRejected(rows);
  }

  /// Converts `count` contiguous elements.
  void operator()(const void *source, void *target, int64_t count) const;

private:
  void selectByteKernels();
  bool tryConvert(Rows rows) const;
  [[noreturn]] void throwFirstRejected(const Rows &rows) const;

  const ElementType &from, &to;
  /// If set, converts the source to f32, which `kernel` then reads.
  RowKernel widenKernel = nullptr;
  RowKernel kernel = nullptr;
  KernelParameters parameters;
};

} // namespace mlir_weights
