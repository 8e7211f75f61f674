/// The fast import path for torch tensors, which retains their storage.

#pragma once

#include "Arrays/DLPack.h"

#include <optional>

namespace mlir_weights {

/// Views a plain tensor or Parameter on the CPU. Empty for anything else.
std::optional<Tensor> importTorch(nb::handle object);

/// The tensor that torch exported as `capsule`; null if torch did not make it.
/// The capsule alone would not stop torch from freeing the memory.
nb::object getExportedTorchTensor(const Capsule &capsule);

} // namespace mlir_weights
