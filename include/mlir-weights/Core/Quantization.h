/// The decoders of quantized weights.

#pragma once

#include "mlir-weights/Core/Reader.h"

#include <optional>

namespace mlir_weights {

/// The kernel for a GGUF block type such as "Q4_K"; null if there is none.
const BlockKernel *findBlockKernel(std::string_view blockType);

/// Marks `ui8` rows as GGUF blocks. Throws if `logicalShape` does not match.
Tensor markQuantized(Tensor bytes, std::string blockType,
                     const Dims &logicalShape);

/// Contiguous GGUF blocks, each of which holds its own scales.
class BlockDecoder final : public Decoder {
public:
  BlockDecoder(const BlockKernel &kernel, const char *blocks)
      : kernel(kernel), blocks(blocks) {}

  /// The range must consist of complete blocks.
  void decode(int64_t first, int64_t count, float *values) const override;

private:
  const BlockKernel &kernel;
  const char *blocks;
};

/// A batch of matrices in which each rectangular block has one scale. Blocks at
/// the lower and right edges may be partial. An element is
/// `(code - (zeroPoint + zeroPointOffset)) * (scale * multiplier / divisor)`.
struct ScaledMatrices {
  /// Of any shape: only the C order of their elements matters.
  Tensor codes, scales;
  std::optional<Tensor> zeroPoints;
  int64_t rowCount, columnCount, blockHeight, blockWidth;
  float zeroPointOffset, multiplier, divisor;
};

class ScaledDecoder final : public Decoder {
public:
  /// Throws if the element counts or the types of the tensors are inconsistent.
  explicit ScaledDecoder(ScaledMatrices description);

  void decode(int64_t first, int64_t count, float *values) const override;

  int64_t getElementCount() const { return matrices.codes.getElementCount(); }
  /// Throws if a tensor is no longer safe to read.
  void checkMemory() const;

private:
  void scaleRow(int64_t row, int64_t column, int64_t count,
                float *values) const;

  const ScaledMatrices matrices;
  const int64_t gridHeight, gridWidth;
  const RangeReader codes, scales;
  std::optional<RangeReader> zeroPoints;
};

} // namespace mlir_weights
