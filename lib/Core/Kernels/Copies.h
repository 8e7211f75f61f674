/// The kernels that move elements without converting them.

#pragma once

#include "Loops.h"

#include <cstddef>
#include <utility>

namespace mlir_weights {
namespace {

template <typename T>
bool copyRows(const Rows &rows, const KernelParameters & /*unused*/) {
  // GCC would turn each step of an element loop into a call to memmove.
  using Vector = char __attribute__((vector_size(KERNELS_WIDTH)));
  constexpr int64_t kStep = KERNELS_WIDTH / sizeof(T);
  forEachStep<kStep, sizeof(T), sizeof(T)>(
      rows, [](const char *source, char *target, int64_t length) {
        if (length == kStep)
          return store(target, load<Vector>(source));
        for (int64_t i = 0; i < length; ++i)
          store(target + i * sizeof(T), load<T>(source + i * sizeof(T)));
      });
  return true;
}

inline RowKernel getCopy(int64_t size) {
  return dispatchSize(
      size, [](auto t) -> RowKernel { return copyRows<decltype(t)>; });
}

template <typename T>
bool lookupRows(const Rows &rows, const KernelParameters &parameters) {
  const char *table = reinterpret_cast<const char *>(parameters.table);
  return mapRows<uint8_t>(rows, [table](uint8_t byte) {
    return load<T>(table + byte * sizeof(T));
  });
}

inline RowKernel getLookup(int64_t size) {
  return dispatchSize(
      size, [](auto t) -> RowKernel { return lookupRows<decltype(t)>; });
}

inline bool maskBytes(const Rows &rows, const KernelParameters &parameters) {
  return mapRows<uint8_t>(rows, [mask = parameters.mask](uint8_t byte) {
    return static_cast<uint8_t>(byte & mask);
  });
}

inline bool normalizeBools(const Rows &rows,
                           const KernelParameters & /*unused*/) {
  return mapRows<uint8_t>(rows,
                          [](uint8_t byte) -> uint8_t { return byte != 0; });
}

template <typename T>
void gatherRun(const char *__restrict source, int64_t stride,
               char *__restrict target, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    store(target + i * sizeof(T), load<T>(source + i * stride));
}

inline void gather(const char *source, int64_t stride, char *target,
                   int64_t count, int64_t size) {
  dispatchSize(size, [=](auto t) {
    using T = decltype(t);
    constexpr int64_t kSize = sizeof(T);
    // The compiler vectorises a stride that it knows.
    switch (stride) {
    case 0:
      return gatherRun<T>(source, 0, target, count);
    case kSize:
      return gatherRun<T>(source, kSize, target, count);
    case -kSize:
      return gatherRun<T>(source, -kSize, target, count);
    case 2 * kSize:
      return gatherRun<T>(source, 2 * kSize, target, count);
    default:
      return gatherRun<T>(source, stride, target, count);
    }
  });
}

inline void unpack(const char *__restrict source, int64_t first, int64_t stride,
                   char *__restrict target, int64_t count, int bits) {
  const auto *bytes = reinterpret_cast<const uint8_t *>(source);
  int64_t i = 0;
  if (bits == 4 && stride == 1 && first % 2 == 0) {
    const uint8_t *pairs = bytes + first / 2;
    for (int64_t j = 0; j < count / 2; ++j) {
      target[2 * j] = static_cast<char>(pairs[j] & 15);
      target[2 * j + 1] = static_cast<char>(pairs[j] >> 4);
    }
    i = count - count % 2;
  }
  for (; i < count; ++i) {
    int64_t bit = (first + i * stride) * bits;
    unsigned window = bytes[bit >> 3];
    if ((bit & 7) + bits > 8)
      window |= bytes[(bit >> 3) + 1] << 8;
    target[i] = static_cast<char>((window >> (bit & 7)) & ((1 << bits) - 1));
  }
}

inline void swapBytes(char *data, int64_t count, int64_t size) {
  auto swapAll = [=](auto t, auto swap) {
    for (int64_t i = 0; i < count; ++i)
      store(data + i * sizeof t, swap(load<decltype(t)>(data + i * sizeof t)));
  };
  if (size == 2)
    swapAll(uint16_t{}, [](uint16_t x) { return __builtin_bswap16(x); });
  else if (size == 4)
    swapAll(uint32_t{}, [](uint32_t x) { return __builtin_bswap32(x); });
  else if (size == 8)
    swapAll(uint64_t{}, [](uint64_t x) { return __builtin_bswap64(x); });
}

/// Interleaves the first or second halves of `a` and `b`.
template <size_t Half, typename Vector, size_t... I>
Vector interleave(Vector a, Vector b, std::index_sequence<I...> /*lanes*/) {
  constexpr size_t kLanes = sizeof...(I);
#ifdef __clang__
  return __builtin_shufflevector(
      a, b, (Half * kLanes / 2 + I / 2 + I % 2 * kLanes)...);
#else
  return __builtin_shuffle(
      a, b, Vector{(Half * kLanes / 2 + I / 2 + I % 2 * kLanes)...});
#endif
}

/// log2(N) rounds of interleaving transpose N vectors of N lanes.
template <typename T, int N>
void transposeBlock(const char *source, int64_t sourcePitch, char *target,
                    int64_t targetPitch) {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from an alias.
  typedef T Vector __attribute__((vector_size(N * sizeof(T))));
  Vector rows[N];
  Vector next[N];
#pragma GCC unroll 16
  for (int i = 0; i < N; ++i)
    __builtin_memcpy(&rows[i], source + i * sourcePitch, sizeof(Vector));
#pragma GCC unroll 4
  for (int round = 1; round < N; round *= 2) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < N / 2; ++i) {
      constexpr std::make_index_sequence<N> kLanes;
      next[2 * i] = interleave<0>(rows[i], rows[i + N / 2], kLanes);
      next[2 * i + 1] = interleave<1>(rows[i], rows[i + N / 2], kLanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i)
      rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < N; ++i)
    __builtin_memcpy(target + i * targetPitch, &rows[i], sizeof(Vector));
}

inline void transpose(const char *source, int64_t sourcePitch, char *target,
                      int64_t rows, int64_t columns, int64_t size) {
  dispatchSize(size, [=](auto t) {
    using T = decltype(t);
    constexpr int64_t kSize = sizeof(T);
    if constexpr (kSize == 16) {
      for (int64_t c = 0; c < columns; ++c)
        gatherRun<T>(source + c * kSize, sourcePitch, target + c * rows * kSize,
                     rows);
    } else {
      constexpr int64_t kFit = KERNELS_WIDTH / kSize;
      constexpr int64_t kN = kFit < kTransposeBlock ? kFit : kTransposeBlock;
      // A partial block spills into the start of the next target row. Going
      // backwards through the rows, the right values are written last.
      for (int64_t c = 0; c < columns; c += kN)
        for (int64_t r = (rows - 1) / kN * kN; r >= 0; r -= kN)
          transposeBlock<T, kN>(source + r * sourcePitch + c * kSize,
                                sourcePitch, target + (c * rows + r) * kSize,
                                rows * kSize);
    }
  });
}

} // namespace
} // namespace mlir_weights
