#include "mlir-weights/Core/Copy.h"

#include "mlir-weights/Core/Reader.h"
#include "mlir-weights/Core/Tasks.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <stdexcept>

namespace mlir_weights {
namespace {

/// A tile is at most this large, so that it stays in the cache.
constexpr int64_t kTileBytes = int64_t{64} << 10;
/// The most rows or columns in a tile, and the most rows in a task.
constexpr int64_t kMaxSide = kMaxRowCount;
constexpr int64_t kCacheLine = 64;
/// A copy that moves fewer bytes runs from the cache, and needs no prefetching.
constexpr int64_t kCachedBytes = int64_t{4} << 20;

/// Too large for the stack of a thread, which may have only 128 KiB.
struct TileBuffers {
  // Beyond the tile, space for the padding of its rows and for partial blocks.
  alignas(kCacheLine) char tile[kTileBytes + 2 * kMaxSide * kCacheLine];
  alignas(kCacheLine) char strip[kTileBytes + kCacheLine];
};

TileBuffers &getTileBuffers() {
  thread_local const auto buffers = std::make_unique<TileBuffers>();
  return *buffers;
}

class Copier {
public:
  /// `base` is the offset of the first element, in the unit of the strides.
  Copier(const Tensor &source, Tensor &target, Overflow overflow,
         const Decoder *decoder = nullptr, int64_t base = 0)
      : source(source), target(target),
        reader(source, *target.type, overflow, decoder),
        copyTarget(*target.type, *target.type), base(base),
        size(target.type->size()),
        bytes(source.getByteCount() + target.getByteCount()) {}

  void run() {
    Axes axes = Axes::simplify(source, size);
    // Reading is fastest along the smallest stride, and writing along the last
    // axis. Where those differ, tiles are transposed in the cache.
    size_t last = axes.list.size() - 1;
    size_t fastest = last;
    for (size_t i = 0; i < last; ++i) {
      int64_t stride = std::abs(axes.list[i].sourceStride);
      if (stride != 0 && stride < std::abs(axes.list[fastest].sourceStride))
        fastest = i;
    }
    if (fastest == last)
      copyRows(std::move(axes));
    else
      copyTiles(std::move(axes), fastest);
  }

private:
  void copyRows(Axes rows) const {
    const Axis inner = rows.removeLast();
    const int64_t count = rows.countElements();
    const int64_t segmentCount = divideUp(inner.size, kTaskElements);
    const int64_t batch =
        std::clamp<int64_t>(kTaskElements / inner.size, 1, kMaxSide);
    runTasks(divideUp(count, batch) * segmentCount, bytes, [&](int64_t task) {
      int64_t row = task / segmentCount * batch;
      int64_t column = task % segmentCount * kTaskElements;
      int64_t length = std::min(batch, count - row);
      int64_t sourceOffsets[kMaxSide];
      int64_t targetOffsets[kMaxSide];
      rows.getOffsets(row, length, &Axis::sourceStride, sourceOffsets);
      rows.getOffsets(row, length, &Axis::targetStride, targetOffsets);
      reader.read(base + column * inner.sourceStride, inner.sourceStride,
                  {nullptr, sourceOffsets, target.data + column * size,
                   targetOffsets, length,
                   std::min(kTaskElements, inner.size - column)});
    });
  }

  /// `columns` are contiguous in the source and `rows` in the target. A tile of
  /// both is read row by row, and written column by column.
  struct Tiling {
    Axes outer, rows, columns;
    int64_t stride, height, width;
  };

  Tiling planTiles(Axes axes, size_t fastest) const {
    Tiling plan = {};
    plan.rows.list = {axes.removeLast()};
    plan.columns.list = {axes.remove(fastest)};
    plan.stride = plan.columns.list[0].sourceStride;
    // A short side, such as a 3x3 filter, absorbs the axes that continue it.
    auto extendSide = [&](Axes &side, int64_t Axis::*stride, int64_t minimum) {
      for (size_t i = axes.list.size();
           i-- > 0 && side.countElements() < minimum;) {
        if (axes.list[i].*stride != side.list[0].*stride * side.list[0].size)
          continue;
        side.list.insert(side.list.begin(), axes.remove(i));
        i = axes.list.size();
      }
    };
    extendSide(plan.columns, &Axis::sourceStride, kCacheLine);
    extendSide(plan.rows, &Axis::targetStride, kMaxSide);
    plan.outer = std::move(axes);

    auto roundUp = [](int64_t length) {
      return divideUp(length, kTransposeBlock) * kTransposeBlock;
    };
    auto getMaxSide = [&](int64_t other) {
      int64_t capacity = kTileBytes / size / roundUp(other);
      return std::min(kMaxSide, capacity / kTransposeBlock * kTransposeBlock);
    };
    // A decoder has a fixed cost for each row of a tile.
    const int64_t preferredWidth =
        (size <= 2 ? 128 : 64) * (reader.hasDecoder() ? 4 : 1);
    plan.height = std::min(
        plan.rows.countElements(),
        getMaxSide(std::min(plan.columns.countElements(), preferredWidth)));
    plan.width =
        std::min(plan.columns.countElements(), getMaxSide(plan.height));
    return plan;
  }

  void copyTiles(Axes axes, size_t fastest) const {
    const Tiling plan = planTiles(std::move(axes), fastest);
    const int64_t rowTileCount =
        divideUp(plan.rows.countElements(), plan.height);
    const int64_t columnTileCount =
        divideUp(plan.columns.countElements(), plan.width);
    // Tiles go in the target's order, while its fresh pages are in the cache.
    runTasks(plan.outer.countElements() * columnTileCount * rowTileCount, bytes,
             [&](int64_t task) {
               copyTile(plan, task / rowTileCount / columnTileCount,
                        task % rowTileCount * plan.height,
                        task / rowTileCount % columnTileCount * plan.width);
             });
  }

  void copyTile(const Tiling &plan, int64_t outer, int64_t row,
                int64_t column) const {
    auto &[tile, strip] = getTileBuffers();
    int64_t sourceOffsets[kMaxSide];
    int64_t targetOffsets[kMaxSide];
    const int64_t height =
        std::min(plan.height, plan.rows.countElements() - row);
    const int64_t width =
        std::min(plan.width, plan.columns.countElements() - column);

    // Adjacent rows are read as one. Others get a pitch that is no power of
    // two, which would map every row to one cache set.
    const bool rowsAreAdjacent =
        plan.rows.list.size() == 1 && width < kCacheLine &&
        plan.rows.list[0].sourceStride == width * plan.stride;
    const int64_t pitch =
        rowsAreAdjacent ? width * size
                        : (divideUp(width * size, kCacheLine) | 1) * kCacheLine;
    const int64_t readCount = rowsAreAdjacent ? 1 : height;
    plan.rows.getOffsets(row, readCount, &Axis::sourceStride, sourceOffsets);
    for (int64_t i = 0; i < readCount; ++i)
      targetOffsets[i] = i * pitch;
    reader.read(base + plan.outer.getOffset(outer, &Axis::sourceStride) +
                    column * plan.stride,
                plan.stride,
                {nullptr, sourceOffsets, tile, targetOffsets, readCount,
                 width * height / readCount});

    char *output = target.data +
                   plan.outer.getOffset(outer, &Axis::targetStride) +
                   row * size;
    const bool columnsAreAdjacent =
        plan.columns.list.size() == 1 &&
        plan.columns.list[0].targetStride == height * size;
    plan.columns.getOffsets(column, width, &Axis::targetStride, targetOffsets);
    for (int64_t i = 0; i < kTransposeBlock; ++i)
      sourceOffsets[i] = i * height * size;
    const bool prefetches = !columnsAreAdjacent && bytes > kCachedBytes;
    for (int64_t c = 0; c < width; c += kTransposeBlock) {
      int64_t length = std::min(kTransposeBlock, width - c);
      int64_t writeCount = columnsAreAdjacent ? 1 : length;
      // The lines of the next strip arrive while this one is transposed.
      const int64_t prefetchEnd = std::min(width, c + 2 * kTransposeBlock);
      for (int64_t i = c + length; prefetches && i < prefetchEnd; ++i)
        kernels.prefetch(output + targetOffsets[i], height * size);
      kernels.transpose(tile + c * size, pitch, strip, height, length, size);
      copyTarget({strip, sourceOffsets, output, targetOffsets + c, writeCount,
                  length * height / writeCount});
    }
  }

  const Kernels &kernels = getKernels();
  const Tensor &source;
  Tensor &target;
  const RowReader reader;
  const Conversion copyTarget;
  const int64_t base;
  const int64_t size;
  const int64_t bytes;
};

} // namespace

void copyTensor(const Tensor &source, Tensor &target, Overflow overflow) {
  if (target.getElementCount() != 0)
    Copier(source, target, overflow).run();
}

void decodeTensor(const Decoder &decoder, const Window &window, Tensor &target,
                  Overflow overflow) {
  Tensor source;
  source.relabel(getF32Type(), window.shape);
  source.strides = window.strides;
  if (target.getElementCount() != 0)
    Copier(source, target, overflow, &decoder, window.offset).run();
}

unsigned findLargestBits(const Tensor &tensor, unsigned mask) {
  const int64_t count = tensor.getElementCount();
  const int64_t size = tensor.type->size();
  std::atomic<unsigned> largest{0};
  runRanges(count, count * size, [&](int64_t first, int64_t length) {
    unsigned found = getKernels().findLargest(tensor.data + first * size,
                                              length, size, mask);
    for (unsigned current = largest;
         current < found && !largest.compare_exchange_weak(current, found);)
      ;
  });
  return largest;
}

Tensor decodeHex(std::string_view digits) {
  const auto size = static_cast<int64_t>(digits.size() / 2);
  Tensor bytes = Tensor::allocate(getByteType(), {size});
  std::atomic<bool> valid{digits.size() % 2 == 0};
  runRanges(size, 3 * size, [&](int64_t first, int64_t length) {
    if (!getKernels().decodeHex(&digits[2 * first], bytes.data + first, length))
      valid = false;
  });
  if (!valid)
    throw std::invalid_argument(
        "invalid hex string: expected pairs of hexadecimal digits");
  return bytes;
}

Tensor packTensor(const Tensor &tensor) {
  const int64_t count = tensor.getElementCount();
  const int bits = tensor.type->bits;
  const int64_t perByte = 8 / bits;
  Tensor packed = Tensor::allocate(getByteType(), {divideUp(count, perByte)});
  runRanges(packed.shape[0], count, [&](int64_t first, int64_t length) {
    const char *elements = tensor.data;
    char *bytes = packed.data;
    for (int64_t i = first; i < first + length; ++i) {
      unsigned byte = 0;
      for (int64_t j = 0; j < perByte && i * perByte + j < count; ++j)
        byte |= static_cast<uint8_t>(elements[i * perByte + j]) << (j * bits);
      bytes[i] = static_cast<char>(byte);
    }
  });
  return packed;
}

} // namespace mlir_weights
