/// The inner loops. Kernels.cpp is built once for each instruction set, and one
/// build is chosen at run time.

#pragma once

#include <cstdint>

namespace mlir_weights {

/// `count` runs of `length` contiguous elements, each at its own byte offset.
struct Rows {
  const char *source;
  const int64_t *sourceOffsets;
  char *target;
  const int64_t *targetOffsets;
  int64_t count;
  int64_t length;

  /// A single run. Not for use in Kernels.cpp, as it is an inline function.
  static Rows fromRun(const void *source, void *target, int64_t length) {
    static constexpr int64_t kOffset = 0;
    return {static_cast<const char *>(source),
            &kOffset,
            static_cast<char *>(target),
            &kOffset,
            1,
            length};
  }
};

/// The result of converting a value that is outside the target's range.
enum class Overflow : uint8_t { Raise, Saturate, Ieee };

/// Set in a code of `ByteFloat` if producing that code is an error.
constexpr uint32_t kRejectedCode = 0x100;

/// A float of at most 8 bits. The codes have no sign bit.
struct ByteFloat {
  uint32_t mantissaBits, bias, signShift, hasNegativeZero, largestCode;
  /// The results for a finite value above the range, infinity and NaN.
  uint32_t overflowCode, infinityCode, nanCode;
  /// The result for a value below the range of a format that has no sign.
  uint32_t nonPositiveCode;
};

struct KernelParameters {
  Overflow overflow;
  /// The bits of a byte that belong to the element.
  uint8_t mask;
  ByteFloat byteFloat;
  /// The 256 results of a lookup, without padding.
  uint64_t table[256];
};

/// Returns false if `KernelParameters::overflow` rejects an element.
using RowKernel = bool (*)(const Rows &, const KernelParameters &);

/// The number formats that have kernels of their own.
enum class Format : uint8_t {
  BF16,
  F16,
  F32,
  F64,
  I8,
  U8,
  I16,
  U16,
  I32,
  U32,
  I64,
  U64,
  ByteFloat,
  UnsignedByteFloat,
  PowerOfTwo,
  /// f32, rounded to odd: rounding it again to a one-byte float equals rounding
  /// the original value once.
  OddF32,
  Other
};

/// `transpose` works in whole blocks of up to this many rows and columns, so
/// both of its buffers need that much padding.
constexpr int64_t kTransposeBlock = 16;

/// Decodes one GGUF block type to f32.
struct BlockKernel {
  const char *name;
  int64_t elementCount, byteCount;
  void (*decode)(const char *blocks, int64_t blockCount, float *values);
};

/// `count` groups of `length` elements, as described by `ScaledMatrices`.
struct Groups {
  /// Overwritten.
  float *scales;
  /// May be null.
  const float *zeroPoints;
  int64_t count, length;
  /// The elements of the first group that precede the run.
  int64_t skipped;
  float zeroPointOffset, multiplier, divisor;
};

/// The range of the finite elements of a run.
template <typename T> struct Extrema {
  T minimum, maximum;
  int64_t finiteCount, zeroCount;
};

struct Moments {
  double sum, squareSum;
};

template <typename T> struct SummaryKernels {
  Extrema<T> (*findExtrema)(const T *values, int64_t count);
  /// The moments of `value * scale - pivot` over the finite values.
  Moments (*sumMoments)(const T *values, int64_t count, double scale,
                        double pivot);
};

/// Multiplying by the power of two `scale` keeps the width of the range finite.
struct Bins {
  double low, high, scale;
  int32_t count;
};

/// The largest errors. `relative` divides by the larger of the two magnitudes.
struct Difference {
  double absolute, relative;
};

struct Kernels {
  const char *name;
  /// Null if there is no kernel for the pair.
  RowKernel (*getConvert)(Format from, Format to);
  RowKernel (*getCopy)(int64_t size);
  /// Maps each byte to a result of `size` bytes.
  RowKernel (*getLookup)(int64_t size);
  RowKernel maskBytes;
  RowKernel normalizeBools;

  void (*gather)(const char *source, int64_t stride, char *target,
                 int64_t count, int64_t size);
  /// As `gather`, where `first` and `stride` count elements of `bits` bits.
  void (*unpack)(const char *source, int64_t first, int64_t stride,
                 char *target, int64_t count, int bits);
  void (*swapBytes)(char *data, int64_t count, int64_t size);
  /// Reads `rows` x `columns` elements, and writes `columns` x `rows`.
  void (*transpose)(const char *source, int64_t sourcePitch, char *target,
                    int64_t rows, int64_t columns, int64_t size);
  /// Loads the cache lines of a range without waiting for them.
  void (*prefetch)(const char *address, int64_t size);
  /// The largest of `element & mask`, for elements of one or two bytes.
  unsigned (*findLargest)(const char *data, int64_t count, int64_t size,
                          unsigned mask);
  void (*encodeHex)(const char *source, char *target, int64_t count);
  /// Writes `count` bytes. False if a digit is not hexadecimal.
  bool (*decodeHex)(const char *source, char *target, int64_t count);

  /// Terminated by an entry whose name is null.
  const BlockKernel *blockKernels;
  /// Subtracts the zero points and multiplies by the scales, in place.
  void (*scaleGroups)(float *values, int64_t count, Groups groups);

  SummaryKernels<float> f32Summary;
  SummaryKernels<double> f64Summary;
  SummaryKernels<int64_t> i64Summary;
  SummaryKernels<uint64_t> u64Summary;
  /// Writes the bin of each value, or `bins.count` if it is in none.
  void (*findBins)(const double *values, int64_t count, Bins bins,
                   int32_t *indices);
  /// Raises `largest` to cover each error `first - second + remainders`.
  Difference (*compareRuns)(const double *first, const double *second,
                            const double *remainders, int64_t count,
                            Difference largest);
};

/// The build in use: by default, the widest that this CPU runs.
const Kernels &getKernels();

/// Switches to the named build. False if it is absent or this CPU lacks it.
bool selectKernels(const char *name);

} // namespace mlir_weights
