#include "mlir-weights/Core/Reader.h"

#include <algorithm>

namespace mlir_weights {

Axes Axes::simplify(const Tensor &source, int64_t targetElementSize) {
  Axes axes;
  for (size_t i = 0; i < source.shape.size(); ++i) {
    Axis axis = {source.shape[i], source.strides[i], 0};
    if (axis.size == 1)
      continue;
    if (!axes.list.empty() &&
        axes.list.back().sourceStride == axis.size * axis.sourceStride)
      axis.size *= axes.removeLast().size;
    axes.list.push_back(axis);
  }
  if (axes.list.empty())
    axes.list.push_back({1, source.type->size(), 0});
  for (size_t i = axes.list.size(); i-- > 0;) {
    axes.list[i].targetStride = targetElementSize;
    targetElementSize *= axes.list[i].size;
  }
  return axes;
}

int64_t Axes::countElements() const {
  int64_t product = 1;
  for (const Axis &axis : list)
    product *= axis.size;
  return product;
}

int64_t Axes::getOffset(int64_t index, int64_t Axis::*stride) const {
  int64_t sum = 0;
  for (size_t i = list.size(); i-- > 0 && index != 0;) {
    sum += index % list[i].size * list[i].*stride;
    index /= list[i].size;
  }
  return sum;
}

void Axes::getOffsets(int64_t first, int64_t count, int64_t Axis::*stride,
                      int64_t *offsets) const {
  const Axis inner = list.empty() ? Axis{1, 0, 0} : list.back();
  for (int64_t i = 0; i < count;) {
    int64_t offset = getOffset(first + i, stride);
    int64_t end = std::min(count, i + inner.size - (first + i) % inner.size);
    for (; i < end; ++i, offset += inner.*stride)
      offsets[i] = offset;
  }
}

Axis Axes::remove(size_t index) {
  Axis axis = list[index];
  list.erase(list.begin() + static_cast<ptrdiff_t>(index));
  return axis;
}

RowReader::RowReader(const Tensor &source, const ElementType &type,
                     Overflow overflow, const Decoder *decoder)
    : source(source), decoder(decoder),
      conversion(*source.type, type, overflow), targetSize(type.size()) {}

void RowReader::read(int64_t base, int64_t stride, Rows rows) const {
  const int64_t sourceSize = source.type->size();
  if (stride == sourceSize && !source.swapped && !source.packed && !decoder) {
    rows.source = source.data + base;
    return conversion(rows);
  }
  alignas(64) float scratch[Decoder::kMaxCount];
  const int64_t step = static_cast<int64_t>(sizeof scratch) / sourceSize;
  for (int64_t row = 0; row < rows.count; ++row) {
    char *target = rows.target + rows.targetOffsets[row];
    for (int64_t i = 0; i < rows.length; i += step) {
      const int64_t count = std::min(step, rows.length - i);
      const int64_t offset = base + rows.sourceOffsets[row] + i * stride;
      if (!decoder)
        load(offset, stride, count, reinterpret_cast<char *>(scratch));
      else if (stride == 1)
        decoder->decode(offset, count, scratch);
      else
        for (int64_t j = 0; j < count; ++j)
          decoder->decode(offset + j * stride, 1, scratch + j);
      conversion(scratch, target + i * targetSize, count);
    }
  }
}

void RowReader::load(int64_t offset, int64_t stride, int64_t count,
                     char *scratch) const {
  const ElementType &type = *source.type;
  if (source.packed)
    kernels.unpack(source.data, offset, stride, scratch, count, type.bits);
  else
    kernels.gather(source.data + offset, stride, scratch, count, type.size());
  // Each part of a complex number is swapped by itself.
  if (source.swapped)
    kernels.swapBytes(scratch, count * type.size() / type.alignment(),
                      type.alignment());
}

RangeReader::RangeReader(Tensor tensor, const ElementType &type)
    : source(std::move(tensor)), reader(source, type, Overflow::Ieee),
      targetSize(type.size()), rows(Axes::simplify(source, targetSize)),
      inner(rows.removeLast()) {}

void RangeReader::read(int64_t first, int64_t count, void *target) const {
  int64_t sourceOffsets[kMaxRowCount];
  int64_t targetOffsets[kMaxRowCount];
  char *output = static_cast<char *>(target);
  while (count > 0) {
    // Complete rows are read in batches, and a partial row by itself.
    const int64_t column = first % inner.size;
    const int64_t length = std::min(count, inner.size - column);
    const int64_t rowCount =
        column == 0 ? std::min(count / length, kMaxRowCount) : 1;
    rows.getOffsets(first / inner.size, rowCount, &Axis::sourceStride,
                    sourceOffsets);
    for (int64_t i = 0; i < rowCount; ++i)
      targetOffsets[i] = i * length * targetSize;
    reader.read(
        column * inner.sourceStride, inner.sourceStride,
        {nullptr, sourceOffsets, output, targetOffsets, rowCount, length});
    first += rowCount * length;
    count -= rowCount * length;
    output += rowCount * length * targetSize;
  }
}

} // namespace mlir_weights
