/// The Python objects that C++ may use. The package registers each one once,
/// so no C++ code names a Python module or member of the package.

#pragma once

#include <nanobind/nanobind.h>

#include <array>

namespace mlir_weights {

namespace nb = nanobind;

// clang-format off
#define MLIR_WEIGHTS_CALLBACKS(X)                                              \
  X(NdarrayType) X(GetNumpyDtype) X(GetDtypeName) X(ConvertWithNumpy)          \
  X(DonationType) X(AdaptArray) X(AdaptViaNumpy) X(RegisterTorch)              \
  X(FindLoadedHosts) X(GetContextClass) X(CreateCarrier) X(DowncastAttribute)  \
  X(DescribeType) X(CreateTensorType) X(CreateDense) X(WriteBytecode)          \
  X(ScanModule) X(AppendGlobals) X(NumpySampleCapsules)                        \
  /* `RegisterTorch` registers the rest. */                                    \
  X(TorchTensorType) X(TorchParameterType) X(TorchToDLPack)                    \
  X(TorchPinStorage) X(TorchSampleCapsules) X(TorchWrapImpl)
// clang-format on

enum class Callback : uint8_t {
#define X(name) name,
  MLIR_WEIGHTS_CALLBACKS(X)
#undef X
      Count
};

/// The references are never dropped.
inline std::array<nb::handle, static_cast<size_t>(Callback::Count)> callbacks;

inline nb::handle getCallback(Callback callback) {
  return callbacks[static_cast<size_t>(callback)];
}

} // namespace mlir_weights
