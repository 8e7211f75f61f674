/// Spreads a loop over the cores that this process may use.

#pragma once

#include <cstdint>
#include <functional>

namespace mlir_weights {

/// The cores allowed by the affinity mask, the cgroup's quota and
/// MLIR_WEIGHTS_NUM_THREADS.
int getThreadCount();

/// Calls `body(i)`, which must not throw, for each i below `count`. `bytes` is
/// the memory that the whole loop moves, and determines the thread count.
void parallelFor(int64_t count, int64_t bytes,
                 const std::function<void(int64_t)> &body);

} // namespace mlir_weights
