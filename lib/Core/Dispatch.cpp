#include "mlir-weights/Core/Kernels.h"

#include <atomic>
#include <string_view>
#include <vector>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
              "blobs and checkpoints are read in place, and are little-endian");

namespace mlir_weights {

namespace builds {
extern const Kernels baseline, avx2, avx512;
} // namespace builds

namespace {

/// The builds that this CPU runs, narrowest first.
std::vector<const Kernels *> getSupportedBuilds() {
  std::vector<const Kernels *> found = {&builds::baseline};
#ifdef __x86_64__
  // Every CPU that has AVX2 also has F16C.
  if (__builtin_cpu_supports("avx2"))
    found.push_back(&builds::avx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    found.push_back(&builds::avx512);
#endif
  return found;
}

std::atomic<const Kernels *> &getSelectedBuild() {
  static std::atomic<const Kernels *> build{getSupportedBuilds().back()};
  return build;
}

} // namespace

const Kernels &getKernels() { return *getSelectedBuild(); }

bool selectKernels(const char *name) {
  for (const Kernels *build : getSupportedBuilds())
    if (std::string_view(build->name) == name) {
      getSelectedBuild() = build;
      return true;
    }
  return false;
}

} // namespace mlir_weights
