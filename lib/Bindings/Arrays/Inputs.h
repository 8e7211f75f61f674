/// Imports any supported array object as a tensor.

#pragma once

#include "Arrays/Conversion.h"

#include <optional>

namespace mlir_weights {

/// The array API's `copy=`: None, False or True.
enum class Copy : uint8_t { IfNeeded, Never, Always };

Copy parseCopy(nb::handle copy);

struct Input {
  Tensor tensor;
  /// The `donatable` marker that the array came in, if any.
  nb::object donation;
  /// Set if the tensor is already a copy; equal for sources that share memory.
  nb::object origin;

  /// Consumes the donation. Call it once the operation can no longer fail.
  void consume() const {
    if (donation)
      donation.attr("consume")();
  }
};

/// Views an MLIR attribute; nothing for any other object. The attribute layer
/// depends on this one, so the module's initialization sets it.
inline std::optional<Tensor> (*importAttribute)(nb::handle object) = nullptr;

/// The tensor is checked, but not pinned. `name`, which may be None, is for
/// errors.
Input importArray(nb::handle array, nb::handle name, Copy copy);

} // namespace mlir_weights
