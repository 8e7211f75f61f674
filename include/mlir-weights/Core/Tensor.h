/// The strided view that every layer exchanges.

#pragma once

#include "mlir-weights/Core/ElementType.h"
#include "mlir-weights/Core/Memory.h"

#include <string>
#include <utility>
#include <vector>

namespace mlir_weights {

using Dims = std::vector<int64_t>;

/// numpy's limit.
constexpr size_t kMaxRank = 64;

/// Marks `ui8` rows as GGUF blocks.
struct Quantization {
  std::string blockType;
  /// The number of elements that one row of bytes encodes.
  int64_t rowLength;
};

struct Tensor {
  char *data = nullptr;
  const ElementType *type = nullptr;
  Dims shape;
  /// In bytes; if `packed`, in elements.
  Dims strides;
  std::shared_ptr<Memory> memory;
  bool readOnly = false;
  /// The bytes of each number are in the order opposite to this machine's.
  bool swapped = false;
  /// Sub-byte elements share bytes, lowest bits first.
  bool packed = false;
  /// If set, a conversion to another type dequantizes.
  std::shared_ptr<const Quantization> quantization;

  static Tensor allocate(const ElementType &type, Dims shape,
                         int64_t alignment = 1, Arena *arena = nullptr);
  /// A read-only, one-dimensional `ui8` tensor.
  static Tensor fromBytes(const void *data, int64_t size,
                          std::shared_ptr<Memory> memory);

  int64_t getElementCount() const;
  /// The size of a contiguous copy with one byte for each sub-byte element.
  int64_t getByteCount() const { return getElementCount() * type->size(); }
  /// The shape after conversion to another type.
  Dims getLogicalShape() const;
  bool isContiguous() const;
  bool isAligned(int64_t alignment) const;
  /// The lowest offset from `data` that is read, and one past the highest.
  std::pair<int64_t, int64_t> getExtent() const;

  /// Reads the same contiguous bytes as another type and shape.
  void relabel(const ElementType &newType, Dims newShape);

  void check() const {
    if (memory)
      memory->check();
  }
  void pin() const {
    if (memory)
      memory->pin();
  }
};

/// The number of elements. Throws if `shape` is negative or too large.
int64_t countElements(const Dims &shape, const ElementType &type);

Dims getContiguousStrides(const Dims &shape, int64_t elementSize);

/// As Python prints a tuple.
std::string formatDims(const Dims &dims);

/// As MLIR prints a type, such as `2x3xbf16`.
std::string formatType(const Dims &shape, const ElementType &type);

} // namespace mlir_weights
