#include "mlir-weights/Core/Quantization.h"

#include "mlir-weights/Core/Tasks.h"

#include <algorithm>

namespace mlir_weights {
namespace {

ScaledMatrices validateMatrices(ScaledMatrices matrices) {
  auto isValid = [&] {
    if (std::min({matrices.rowCount, matrices.columnCount, matrices.blockHeight,
                  matrices.blockWidth}) < 1)
      return false;
    const int64_t size =
        countElements({matrices.rowCount, matrices.columnCount}, getF32Type());
    const int64_t codeCount = matrices.codes.getElementCount();
    const int64_t scaleCount =
        codeCount / size * divideUp(matrices.rowCount, matrices.blockHeight) *
        divideUp(matrices.columnCount, matrices.blockWidth);
    auto matches = [](const Tensor &tensor, int64_t count) {
      return tensor.type->kind != Kind::Complex &&
             tensor.getElementCount() == count;
    };
    return matches(matrices.codes, codeCount / size * size) &&
           matches(matrices.scales, scaleCount) &&
           (!matrices.zeroPoints || matches(*matrices.zeroPoints, scaleCount));
  };
  if (!isValid())
    throw std::invalid_argument(
        "codes " + formatType(matrices.codes.shape, *matrices.codes.type) +
        " do not match scales " +
        formatType(matrices.scales.shape, *matrices.scales.type) +
        " for blocks of " +
        formatDims({matrices.blockHeight, matrices.blockWidth}));
  return matrices;
}

} // namespace

const BlockKernel *findBlockKernel(std::string_view blockType) {
  for (const BlockKernel *kernel = getKernels().blockKernels; kernel->name;
       ++kernel)
    if (blockType == kernel->name)
      return kernel;
  return nullptr;
}

Tensor markQuantized(Tensor bytes, std::string blockType,
                     const Dims &logicalShape) {
  countElements(logicalShape, getF32Type());
  bool matches = bytes.type == &getByteType() && !logicalShape.empty() &&
                 logicalShape.size() == bytes.shape.size() &&
                 std::equal(logicalShape.begin(), logicalShape.end() - 1,
                            bytes.shape.begin()) &&
                 (logicalShape.back() == 0) == (bytes.shape.back() == 0);
  if (const BlockKernel *kernel = findBlockKernel(blockType); kernel && matches)
    matches = logicalShape.back() % kernel->elementCount == 0 &&
              logicalShape.back() / kernel->elementCount * kernel->byteCount ==
                  bytes.shape.back();
  if (!matches)
    throw std::invalid_argument(formatType(bytes.shape, *bytes.type) +
                                " cannot hold " + blockType +
                                " data of shape " + formatDims(logicalShape));
  bytes.quantization = std::make_shared<Quantization>(
      Quantization{std::move(blockType), logicalShape.back()});
  return bytes;
}

void BlockDecoder::decode(int64_t first, int64_t count, float *values) const {
  kernel.decode(blocks + first / kernel.elementCount * kernel.byteCount,
                count / kernel.elementCount, values);
}

ScaledDecoder::ScaledDecoder(ScaledMatrices description)
    : matrices(validateMatrices(std::move(description))),
      gridHeight(divideUp(matrices.rowCount, matrices.blockHeight)),
      gridWidth(divideUp(matrices.columnCount, matrices.blockWidth)),
      codes(matrices.codes, getF32Type()),
      scales(matrices.scales, getF32Type()) {
  if (matrices.zeroPoints)
    zeroPoints.emplace(*matrices.zeroPoints, getF32Type());
}

void ScaledDecoder::checkMemory() const {
  matrices.codes.check();
  matrices.scales.check();
  if (matrices.zeroPoints)
    matrices.zeroPoints->check();
}

void ScaledDecoder::decode(int64_t first, int64_t count, float *values) const {
  codes.read(first, count, values);
  int64_t row = first / matrices.columnCount;
  for (int64_t column = first % matrices.columnCount; count > 0; column = 0) {
    const int64_t length = std::min(count, matrices.columnCount - column);
    scaleRow(row++, column, length, values);
    values += length;
    count -= length;
  }
}

void ScaledDecoder::scaleRow(int64_t row, int64_t column, int64_t count,
                             float *values) const {
  const int64_t width = matrices.blockWidth;
  const int64_t gridRow = row / matrices.rowCount * gridHeight +
                          row % matrices.rowCount / matrices.blockHeight;
  const int64_t firstGroup = gridRow * gridWidth + column / width;
  const int64_t groupCount = divideUp(column % width + count, width);
  alignas(64) float groupScales[kMaxCount];
  alignas(64) float groupZeroPoints[kMaxCount];
  scales.read(firstGroup, groupCount, groupScales);
  if (zeroPoints)
    zeroPoints->read(firstGroup, groupCount, groupZeroPoints);
  getKernels().scaleGroups(values, count,
                           {groupScales, zeroPoints ? groupZeroPoints : nullptr,
                            groupCount, width, column % width,
                            matrices.zeroPointOffset, matrices.multiplier,
                            matrices.divisor});
}

} // namespace mlir_weights
