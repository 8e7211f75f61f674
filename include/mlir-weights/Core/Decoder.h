/// The interface between quantized data and the strided-copy engine.

#pragma once

#include <cstdint>

namespace mlir_weights {

/// Computes the elements of a logical tensor, as f32 and by flat index.
class Decoder {
public:
  /// The most elements in one call. It is a multiple of every GGUF block size.
  static constexpr int64_t kMaxCount = 2048;

  Decoder() = default;
  Decoder(const Decoder &) = delete;
  Decoder &operator=(const Decoder &) = delete;
  virtual ~Decoder() = default;

  /// May be called on several threads at once.
  virtual void decode(int64_t first, int64_t count, float *values) const = 0;
};

} // namespace mlir_weights
