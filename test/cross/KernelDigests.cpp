/// Prints a digest of each kernel's output on fixed inputs, so that two
/// architectures can be compared with `diff`.

#include "mlir-weights/Core/Conversion.h"
#include "mlir-weights/Core/Copy.h"
#include "mlir-weights/Core/Quantization.h"
#include "mlir-weights/Core/Statistics.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <iostream>
#include <random>

using namespace mlir_weights;

namespace {

/// Every 16-bit pattern, and an incomplete vector at the end.
constexpr int64_t kRowCount = 259, kColumnCount = 257;

const ElementType &getType(const char *name) { return *findElementType(name); }

/// FNV-1a.
void printDigest(const std::string &label, const Tensor &tensor) {
  uint64_t digest = 0xCBF29CE484222325;
  for (int64_t i = 0, size = tensor.getByteCount(); i < size; ++i)
    digest = (digest ^ static_cast<uint8_t>(tensor.data[i])) * 0x100000001B3;
  std::cout << label << ' ' << std::hex << digest << std::dec << '\n';
}

/// The top 16 bits of the elements count up. The others are random in half of
/// the elements, and zero in the rest, which makes ties in rounding.
Tensor createInput(const ElementType &type, Dims shape) {
  Tensor tensor = Tensor::allocate(type, std::move(shape));
  std::mt19937_64 random(type.index());
  const int64_t size = type.size();
  for (int64_t i = 0, count = tensor.getElementCount(); i < count; ++i) {
    char *element = tensor.data + i * size;
    const bool isTie = size > 1 && random() % 2;
    for (int64_t j = 0; j < size; ++j)
      element[j] = static_cast<char>(isTie ? 0 : random());
    if (size > 1)
      std::memcpy(element + size - 2, &i, 2);
  }
  return tensor;
}

Tensor convert(const Tensor &source, const ElementType &type,
               Overflow overflow = Overflow::Ieee) {
  Tensor target = Tensor::allocate(type, source.shape);
  copyTensor(source, target, overflow);
  return target;
}

/// Replaces each NaN by `replacement`.
Tensor replaceNans(const Tensor &source, double replacement) {
  Tensor values = convert(source, getType("f64"));
  auto *first = reinterpret_cast<double *>(values.data);
  std::replace_if(
      first, first + values.getElementCount(),
      [](double value) { return std::isnan(value); }, replacement);
  return values;
}

void printConversions(const ElementType &from) {
  const Tensor input = createInput(from, {kRowCount, kColumnCount});
  for (const ElementType &to : kElementTypes) {
    if (!Conversion::exists(from, to))
      continue;
    for (Overflow overflow :
         {Overflow::Raise, Overflow::Saturate, Overflow::Ieee}) {
      const std::string label = std::string("convert ") + from.name + " " +
                                to.name + " " +
                                std::to_string(static_cast<int>(overflow));
      // Each row is converted alone, as one rejected value ends a conversion.
      Tensor output = Tensor::allocate(to, input.shape);
      const Conversion conversion(from, to, overflow);
      for (int64_t row = 0; row < kRowCount; ++row) {
        char *target = output.data + row * output.strides[0];
        try {
          conversion(input.data + row * input.strides[0], target, kColumnCount);
        } catch (const UnrepresentableValue &) {
          std::memset(target, 0x55, output.strides[0]);
        }
      }
      printDigest(label, output);
    }
  }
}

void printLayouts(const ElementType &type) {
  const Tensor input = createInput(type, {kRowCount, kColumnCount});
  Tensor transposed = input, strided = input, swapped = input;
  std::swap(transposed.shape[0], transposed.shape[1]);
  std::swap(transposed.strides[0], transposed.strides[1]);
  strided.shape[1] /= 3;
  strided.strides[1] *= 3;
  swapped.swapped = type.size() > 1;
  const std::string name = type.name;
  printDigest("transpose " + name, convert(transposed, type));
  printDigest("gather " + name, convert(strided, type));
  printDigest("swap " + name, convert(swapped, type));
  if (type.isSubByte()) {
    Tensor packed = input;
    packed.packed = true;
    printDigest("unpack " + name, convert(packed, type));
  }
  if (type.size() <= 2)
    std::cout << "largest " << name << ' ' << findLargestBits(input, 0x7F7F)
              << '\n';
}

void printDecoded(const std::string &label, const Decoder &decoder,
                  int64_t count) {
  Tensor values = Tensor::allocate(getType("f32"), {count});
  decodeTensor(decoder, {0, {count}, {1}}, values, Overflow::Ieee);
  // IEEE 754 leaves the sign and payload of a computed NaN to the processor.
  printDigest(label, replaceNans(values, NAN));
}

void printQuantization() {
  constexpr int64_t kBlockCount = 1000;
  for (const BlockKernel *kernel = getKernels().blockKernels; kernel->name;
       ++kernel) {
    const Tensor blocks =
        createInput(getByteType(), {kBlockCount, kernel->byteCount});
    printDecoded(std::string("blocks ") + kernel->name,
                 BlockDecoder(*kernel, blocks.data),
                 kBlockCount * kernel->elementCount);
  }
  const Dims grid = {(kRowCount + 1) / 2, (kColumnCount + 15) / 16};
  for (const char *codes : {"f8E4M3FN", "f4E2M1FN", "i8", "ui4"})
    for (const char *scales : {"f8E8M0FNU", "f8E4M3FN"})
      printDecoded(
          std::string("scaled ") + codes + " " + scales,
          ScaledDecoder({createInput(getType(codes), {kRowCount, kColumnCount}),
                         createInput(getType(scales), grid),
                         createInput(getType("i8"), grid), kRowCount,
                         kColumnCount, 2, 16, 8, 0.3F, 1.7F}),
          kRowCount * kColumnCount);
}

void printStatistics(const ElementType &type) {
  const Tensor input = createInput(type, {kRowCount, kColumnCount});
  Statistics statistics;
  statistics.add(input);
  std::cout << "statistics " << type.name << std::hexfloat;
  for (const Statistics::Number &bound :
       {statistics.minimum, statistics.maximum})
    std::visit([](auto value) { std::cout << ' ' << value; }, bound);
  std::cout << ' ' << statistics.finiteCount << ' ' << statistics.nanCount
            << ' ' << statistics.infinityCount << ' ' << statistics.zeroCount
            << '\n';
  // The compiler chooses the order of these sums, and so their last bits.
  std::cout << "moments " << type.name << std::defaultfloat
            << std::setprecision(10) << ' ' << statistics.mean << ' '
            << statistics.deviation << std::hexfloat << "\nhistogram "
            << type.name;
  Histogram histogram(-100, 100, 13);
  histogram.add(input);
  for (int64_t count : histogram.counts)
    std::cout << ' ' << count;
  const Tensor numbers = replaceNans(input, 0);
  const Difference difference = computeDifference(
      numbers, convert(numbers, getType("bf16"), Overflow::Saturate));
  std::cout << "\ndifference " << type.name << ' ' << difference.absolute << ' '
            << difference.relative << '\n';
}

void printHexadecimal() {
  const Tensor bytes = createInput(getByteType(), {1001});
  Tensor digits = Tensor::allocate(getByteType(), {2002});
  getKernels().encodeHex(bytes.data, digits.data, bytes.getByteCount());
  printDigest("encode hex", digits);
  printDigest("decode hex", decodeHex({digits.data, 2002}));
}

} // namespace

/// The argument names the build of the kernels.
int main(int argumentCount, char **arguments) try {
  if (argumentCount != 2 || !selectKernels(arguments[1])) {
    std::cerr << "expected the name of a build that this CPU runs\n";
    return 2;
  }
  for (const ElementType &type : kElementTypes) {
    printConversions(type);
    printLayouts(type);
    if (type.kind != Kind::Complex)
      printStatistics(type);
  }
  printQuantization();
  printHexadecimal();
} catch (const std::exception &error) {
  std::cerr << error.what() << '\n';
  return 1;
}
