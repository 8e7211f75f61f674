/// The kernels that scale quantized codes in f32.

#pragma once

#include "GgufBlocks.h"

namespace mlir_weights {
namespace {

constexpr int kFloatLanes = KERNELS_WIDTH / sizeof(float);
using FloatVector = float __attribute__((vector_size(KERNELS_WIDTH)));

/// `kFloatLanes` signed bytes, as floats.
inline FloatVector loadCodes(const uint8_t *codes) {
#if KERNELS_WIDTH == 64
  constexpr __mmask16 kAll = 0xFFFF; // GCC 12 warns about the unmasked forms.
  return _mm512_maskz_cvtepi32_ps(
      kAll, _mm512_maskz_cvtepi8_epi32(kAll, load<__m128i>(codes)));
#elif KERNELS_WIDTH == 32
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(codes)));
#else
  // Each lane gets one byte in its top bits, and a shift extends the sign.
  using IntVector = int32_t __attribute__((vector_size(KERNELS_WIDTH)));
  const auto word = load<uint32_t>(codes);
  const uint32_t lanes[] = {word << 24, word << 16, word << 8, word};
  return __builtin_convertvector(load<IntVector>(lanes) >> 24, FloatVector);
#endif
}

/// The one loop for every GGUF block type.
template <typename Block>
void decodeBlocks(const char *blocks, int64_t blockCount, float *values) {
  // Unpacking a batch ahead hides the latency from each store to its load.
  constexpr int64_t kBatch = 1024;
  constexpr int64_t kPrefetchDistance = 1024;
  constexpr int64_t kBatchBlocks = kBatch / Block::kElements;
  constexpr int64_t kBlockGroups = Block::kElements / Block::kGroup;
  alignas(64) uint8_t codes[kBatch];
  alignas(64) float scales[kBatch / Block::kGroup];
  alignas(64) float offsets[kBatch / Block::kGroup];
  const auto *block = reinterpret_cast<const uint8_t *>(blocks);
  for (; blockCount > 0; blockCount -= kBatchBlocks, values += kBatch) {
    const int64_t count = blockCount < kBatchBlocks ? blockCount : kBatchBlocks;
    for (int64_t i = 0; i < count; ++i, block += Block::kBytes)
      Block::unpack(block,
                    {codes + i * Block::kElements, scales + i * kBlockGroups,
                     offsets + i * kBlockGroups});
    for (int64_t group = 0; group < count * kBlockGroups; ++group) {
      // Memory is otherwise idle during this loop. Prefetching never faults.
      __builtin_prefetch(block + kPrefetchDistance +
                         group * (Block::kBytes / kBlockGroups + 1));
#pragma GCC unroll 8
      for (int64_t i = 0; i < Block::kGroup; i += kFloatLanes) {
        const int64_t index = group * Block::kGroup + i;
        FloatVector result =
            (loadCodes(codes + index) - static_cast<float>(Block::kZeroPoint)) *
            scales[group];
        if constexpr (Block::kHasOffset)
          result += offsets[group];
        store(values + index, result);
      }
    }
  }
}

template <typename Block>
constexpr BlockKernel createBlockKernel(const char *name) {
  return {name, Block::kElements, Block::kBytes, decodeBlocks<Block>};
}

constexpr BlockKernel kBlockKernels[] = {
    createBlockKernel<LegacyBlock<4, false>>("Q4_0"),
    createBlockKernel<LegacyBlock<4, true>>("Q4_1"),
    createBlockKernel<LegacyBlock<5, false>>("Q5_0"),
    createBlockKernel<LegacyBlock<5, true>>("Q5_1"),
    createBlockKernel<Q8Block>("Q8_0"),
    createBlockKernel<Q2KBlock>("Q2_K"),
    createBlockKernel<Q3KBlock>("Q3_K"),
    createBlockKernel<Q45KBlock<4>>("Q4_K"),
    createBlockKernel<Q45KBlock<5>>("Q5_K"),
    createBlockKernel<Q6KBlock>("Q6_K"),
    createBlockKernel<Iq4NlBlock>("IQ4_NL"),
    createBlockKernel<Iq4XsBlock>("IQ4_XS"),
    createBlockKernel<Mxfp4Block>("MXFP4"),
    {}};

inline void scaleRun(float *values, int64_t count, float zeroPoint,
                     float scale) {
  int64_t i = 0;
  for (; i + kFloatLanes <= count; i += kFloatLanes)
    store(values + i, (load<FloatVector>(values + i) - zeroPoint) * scale);
  for (int64_t j = 0; j < kFloatLanes - 1 && i + j < count; ++j)
    values[i + j] = (values[i + j] - zeroPoint) * scale;
}

inline void scaleGroups(float *values, int64_t count, Groups groups) {
  if (groups.multiplier != 1 || groups.divisor != 1)
    for (int64_t i = 0; i < groups.count; ++i)
      groups.scales[i] = groups.scales[i] * groups.multiplier / groups.divisor;
  int64_t group = 0;
  auto scaleNextGroup = [&](int64_t length) {
    float zeroPoint = groups.zeroPointOffset;
    if (groups.zeroPoints)
      zeroPoint += groups.zeroPoints[group];
    scaleRun(values, length, zeroPoint, groups.scales[group++]);
    values += length;
    count -= length;
  };
  const int64_t firstLength = groups.length - groups.skipped;
  scaleNextGroup(count < firstLength ? count : firstLength);
  // A constant length removes the loop from the short groups of NVFP4 and MX.
  while (groups.length == 16 && count >= 16)
    scaleNextGroup(16);
  while (groups.length == 32 && count >= 32)
    scaleNextGroup(32);
  while (count > 0)
    scaleNextGroup(count < groups.length ? count : groups.length);
}

} // namespace
} // namespace mlir_weights
