/// Parallel loops that can fail, and that a signal can interrupt.

#pragma once

#include <cstdint>
#include <functional>

namespace mlir_weights {

/// The elements in one task of a pass that needs no tiles.
constexpr int64_t kTaskElements = int64_t{32} << 10;

inline int64_t divideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// Registers the function that `runTasks` calls periodically on its calling
/// thread. The function throws to cancel the loop.
void setInterruptCheck(void (*check)());

/// As `parallelFor`, but `body` may throw. Rethrows the exception of the lowest
/// task that failed; later tasks may be skipped.
void runTasks(int64_t count, int64_t bytes,
              const std::function<void(int64_t)> &body);

/// Calls `body(first, length)` on consecutive ranges of `kTaskElements`.
void runRanges(int64_t elementCount, int64_t bytes,
               const std::function<void(int64_t, int64_t)> &body);

} // namespace mlir_weights
