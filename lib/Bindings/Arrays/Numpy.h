/// Imports and exports numpy arrays, dtypes and byte buffers.

#pragma once

#include "Arrays/DLPack.h"

namespace mlir_weights {

/// Exports a run of bytes through the buffer protocol. `Tensor` does not, as
/// numpy would prefer that to `__array__` and lose the dtype.
struct Bytes {
  char *data;
  int64_t size;
  bool readOnly;
  std::shared_ptr<Memory> memory;
};

void bindBytes(nb::module_ &module);

/// The bytes from the lowest to the highest address that `tensor` reads.
nb::object exportBytes(const Tensor &tensor);

/// The numpy array, torch tensor or `Tensor` that `capsule` exports; null for
/// another producer. The capsule alone does not stop those from freeing memory.
nb::object findProducer(const Capsule &capsule);

bool isNumpyArray(nb::handle object);
Tensor importNumpy(nb::handle array);
nb::object exportNumpy(const Tensor &tensor);

nb::object getNumpyDtype(const Tensor &tensor);

/// Any of the spellings that the API accepts for a dtype.
const ElementType &parseDtype(nb::handle dtype);

} // namespace mlir_weights
