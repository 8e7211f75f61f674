/// The parts of `bindTensors` that have files of their own.

#pragma once

#include "Interpreter.h"

namespace mlir_weights {

void bindQuantization(nb::module_ &module);
void bindStatistics(nb::module_ &module);

} // namespace mlir_weights
