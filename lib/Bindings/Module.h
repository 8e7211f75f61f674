/// The parts of the extension module.

#pragma once

#include "Interpreter.h"

namespace mlir_weights {

/// `Tensor`, and the functions from tensors to tensors.
void bindTensors(nb::module_ &module);

/// Host discovery, and the IR editor of a host with a C API.
void bindHosts(nb::module_ &module);

/// The resources of one module, and their replacement.
void bindResourceIndex(nb::module_ &module);

/// Bytecode and text, apart from their blobs.
void bindDocuments(nb::module_ &module);

} // namespace mlir_weights
