/// Reads the elements of a tensor of any layout as contiguous runs of one type.

#pragma once

#include "mlir-weights/Core/Conversion.h"
#include "mlir-weights/Core/Decoder.h"

namespace mlir_weights {

/// The most rows that are read in one call.
constexpr int64_t kMaxRowCount = 512;

struct Axis {
  int64_t size, sourceStride, targetStride;
};

/// Axes, outermost first, that one flat index runs over.
struct Axes {
  std::vector<Axis> list;

  /// The axes of a copy of `source` to a contiguous target, without those of
  /// size 1 and with contiguous neighbours merged. There is at least one.
  static Axes simplify(const Tensor &source, int64_t targetElementSize);

  int64_t countElements() const;
  int64_t getOffset(int64_t index, int64_t Axis::*stride) const;
  /// Writes the offsets of `count` consecutive indices.
  void getOffsets(int64_t first, int64_t count, int64_t Axis::*stride,
                  int64_t *offsets) const;
  Axis remove(size_t index);
  Axis removeLast() { return remove(list.size() - 1); }
};

/// Gathers, unpacks, swaps or decodes, and then converts.
class RowReader {
public:
  /// With a `decoder`, `source` is an f32 tensor without data, whose strides
  /// count the decoder's elements. Both must outlive the reader.
  RowReader(const Tensor &source, const ElementType &type, Overflow overflow,
            const Decoder *decoder = nullptr);

  /// Reads `rows`, whose elements are `stride` apart and whose source offsets
  /// are relative to `base`. Ignores `rows.source`.
  void read(int64_t base, int64_t stride, Rows rows) const;

  bool hasDecoder() const { return decoder != nullptr; }

private:
  void load(int64_t offset, int64_t stride, int64_t count, char *scratch) const;

  const Kernels &kernels = getKernels();
  const Tensor &source;
  const Decoder *decoder;
  const Conversion conversion;
  const int64_t targetSize;
};

/// Reads ranges of a tensor in C order.
class RangeReader {
public:
  RangeReader(Tensor tensor, const ElementType &type);
  RangeReader(const RangeReader &) = delete;
  RangeReader &operator=(const RangeReader &) = delete;

  void read(int64_t first, int64_t count, void *target) const;

private:
  const Tensor source;
  const RowReader reader;
  const int64_t targetSize;
  Axes rows;
  Axis inner;
};

} // namespace mlir_weights
