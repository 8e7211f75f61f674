/// The element-wise loops that the kernels are built from.

#pragma once

#include "mlir-weights/Core/Kernels.h"

namespace mlir_weights {
namespace {

struct Bytes16 {
  uint64_t low, high;
};

// Sources may be misaligned.
template <typename T> T load(const void *address) {
  T value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}
template <typename T> void store(void *address, T value) {
  __builtin_memcpy(address, &value, sizeof value);
}

/// Calls `body` with a value of an unsigned type of `size` bytes.
template <typename Body> auto dispatchSize(int64_t size, Body body) {
  switch (size) {
  case 1:
    return body(uint8_t{});
  case 2:
    return body(uint16_t{});
  case 4:
    return body(uint32_t{});
  case 8:
    return body(uint64_t{});
  default:
    return body(Bytes16{});
  }
}

/// `function(element, flags)` returns a result, and may set bits in `flags`.
/// Each lane has its own flags, so no step needs a horizontal reduction.
template <typename In, typename Flags, typename Function>
void mapRun(const char *__restrict source, char *__restrict target,
            Flags *__restrict flags, int64_t length, Function function) {
  for (int64_t i = 0; i < length; ++i) {
    auto result = function(load<In>(source + i * sizeof(In)), flags[i]);
    store(target + i * sizeof result, result);
  }
}

[[gnu::always_inline]] inline void prefetchBytes(const char *address,
                                                 int64_t size) {
  constexpr int64_t kLine = 64;
  for (int64_t offset = 0; offset < size; offset += kLine)
    __builtin_prefetch(address + offset);
  // A misaligned range ends in one more line.
  __builtin_prefetch(address + size - 1);
}

/// Calls `body(source, target, length)` to cover each row. `length` is `Step`,
/// unless the whole row is shorter.
template <int64_t Step, int64_t SourceSize, int64_t TargetSize, typename Body>
[[gnu::always_inline]] inline void forEachStep(Rows rows, Body body) {
  // The hardware does not prefetch across the distant rows of a tile.
  constexpr int64_t kRowsAhead = 8;
  constexpr int64_t kMaxPrefetch = 1024;
  const int64_t length = rows.length;
  const int64_t bytes = length * SourceSize;
  for (int64_t row = 0; row < rows.count; ++row) {
    if (row + kRowsAhead < rows.count && bytes <= kMaxPrefetch)
      prefetchBytes(rows.source + rows.sourceOffsets[row + kRowsAhead], bytes);
    const char *source = rows.source + rows.sourceOffsets[row];
    char *target = rows.target + rows.targetOffsets[row];
    if (length < Step) {
      body(source, target, length);
      continue;
    }
    // The last step overlaps the one before it, in place of a scalar tail.
    for (int64_t i = 0; i < length; i += Step) {
      int64_t first = i + Step > length ? length - Step : i;
      body(source + first * SourceSize, target + first * TargetSize, Step);
    }
  }
}

/// Returns the union of the flags.
template <typename In, typename Flags, typename Function>
Flags mapRowsWithFlags(const Rows &rows, Function function) {
  constexpr int64_t kStep = KERNELS_WIDTH;
  Flags flags[kStep] = {};
  auto mapStep =
      [&flags, function](const char *source, char *target, int64_t length)
          __attribute__((always_inline)) {
            mapRun<In>(source, target, flags, length, function);
          };
  forEachStep<kStep, sizeof(In), sizeof(function(In{}, flags[0]))>(rows,
                                                                   mapStep);
  Flags combined = 0;
  for (Flags lane : flags)
    combined |= lane;
  return combined;
}

/// For a `function` that rejects no element.
template <typename In, typename Function>
bool mapRows(const Rows &rows, Function function) {
  mapRowsWithFlags<In, uint8_t>(
      rows, [function](In value, uint8_t &) { return function(value); });
  return true;
}

} // namespace
} // namespace mlir_weights
