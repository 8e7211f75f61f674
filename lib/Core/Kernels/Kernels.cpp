// Built once for each instruction set, with KERNELS_NAME and KERNELS_WIDTH (the
// bytes in a vector) defined. The headers of this directory have internal
// linkage and call no inline library function: the linker could pick this
// build's copy for a CPU that cannot run it.

#include "Conversions.h"
#include "Copies.h"
#include "Dequantization.h"
#include "Hexadecimal.h"
#include "Reductions.h"

namespace mlir_weights {

#define QUOTE(name) #name
#define QUOTE_VALUE(name) QUOTE(name)

namespace builds {
extern const Kernels KERNELS_NAME;
const Kernels KERNELS_NAME = {QUOTE_VALUE(KERNELS_NAME),
                              getConvert,
                              getCopy,
                              getLookup,
                              maskBytes,
                              normalizeBools,
                              gather,
                              unpack,
                              swapBytes,
                              transpose,
                              prefetchBytes,
                              findLargest,
                              encodeHex,
                              decodeHex,
                              kBlockKernels,
                              scaleGroups,
                              kSummaryKernels<float>,
                              kSummaryKernels<double>,
                              kSummaryKernels<int64_t>,
                              kSummaryKernels<uint64_t>,
                              findBins,
                              compareRuns};
} // namespace builds

} // namespace mlir_weights
