#include "mlir-weights/Core/Tensor.h"

#include <algorithm>
#include <stdexcept>
#include <tuple>

namespace mlir_weights {

Tensor Tensor::allocate(const ElementType &type, Dims shape, int64_t alignment,
                        Arena *arena) {
  Tensor tensor;
  tensor.relabel(type, std::move(shape));
  int64_t size = tensor.getByteCount();
  std::tie(tensor.data, tensor.memory) = arena
                                             ? arena->allocate(size, alignment)
                                             : allocateAligned(size, alignment);
  return tensor;
}

Tensor Tensor::fromBytes(const void *data, int64_t size,
                         std::shared_ptr<Memory> memory) {
  Tensor tensor;
  tensor.relabel(getByteType(), {size});
  tensor.data = static_cast<char *>(const_cast<void *>(data));
  tensor.memory = std::move(memory);
  tensor.readOnly = true;
  return tensor;
}

int64_t Tensor::getElementCount() const {
  int64_t count = 1;
  for (int64_t size : shape)
    count *= size;
  return count;
}

Dims Tensor::getLogicalShape() const {
  Dims logical = shape;
  if (quantization)
    logical.back() = quantization->rowLength;
  return logical;
}

bool Tensor::isContiguous() const {
  int64_t expected = type->size();
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] != 1 && strides[i] != expected)
      return getElementCount() == 0;
    expected *= shape[i];
  }
  return true;
}

bool Tensor::isAligned(int64_t alignment) const {
  return (reinterpret_cast<uintptr_t>(data) & (alignment - 1)) == 0;
}

std::pair<int64_t, int64_t> Tensor::getExtent() const {
  if (getElementCount() == 0)
    return {0, 0};
  int64_t low = 0;
  int64_t high = type->size();
  for (size_t i = 0; i < shape.size(); ++i)
    (strides[i] < 0 ? low : high) += strides[i] * (shape[i] - 1);
  if (packed)
    return {(low * type->bits) >> 3, (high * type->bits + 7) >> 3};
  return {low, high};
}

void Tensor::relabel(const ElementType &newType, Dims newShape) {
  countElements(newShape, newType);
  type = &newType;
  quantization = nullptr;
  shape = std::move(newShape);
  strides = getContiguousStrides(shape, newType.size());
}

int64_t countElements(const Dims &shape, const ElementType &type) {
  if (shape.size() > kMaxRank)
    throw std::invalid_argument("a tensor has " + std::to_string(shape.size()) +
                                " dimensions; the limit is " +
                                std::to_string(kMaxRank));
  // Counted in bits and without the zeros, so that no stride overflows either.
  int64_t bits = type.size() * 8;
  int64_t count = 1;
  for (int64_t size : shape) {
    if (size < 0 ||
        __builtin_mul_overflow(bits, std::max<int64_t>(size, 1), &bits))
      throw std::invalid_argument("the shape " + formatDims(shape) +
                                  " is negative or overflows");
    count *= size;
  }
  return count;
}

Dims getContiguousStrides(const Dims &shape, int64_t elementSize) {
  Dims strides(shape.size());
  for (size_t i = shape.size(); i-- > 0;) {
    strides[i] = elementSize;
    elementSize *= std::max<int64_t>(shape[i], 1);
  }
  return strides;
}

std::string formatDims(const Dims &dims) {
  std::string text = "(";
  for (size_t i = 0; i < dims.size(); ++i)
    text += (i ? ", " : "") + std::to_string(dims[i]);
  return text + (dims.size() == 1 ? ",)" : ")");
}

std::string formatType(const Dims &shape, const ElementType &type) {
  std::string text;
  for (int64_t size : shape)
    text += std::to_string(size) + "x";
  return text + type.name;
}

} // namespace mlir_weights
