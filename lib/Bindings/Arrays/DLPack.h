/// Imports and exports DLPack capsules.

#pragma once

#include "Interpreter.h"
#include "mlir-weights/Core/Tensor.h"

#include <nanobind/ndarray.h>

#include <optional>

namespace mlir_weights {

/// Inspects a capsule without consuming it. Unlike `nb::ndarray`, it exposes
/// the flags and the producer.
struct Capsule {
  /// Throws unless `capsule` is a DLPack capsule that is still unused.
  explicit Capsule(nb::handle capsule);

  /// The managed tensor behind the base of a `numpy.from_dlpack` result.
  static std::optional<Capsule> fromNumpyBase(nb::handle base);

  /// The tensor that `exportCapsule` exported; null for another producer.
  const Tensor *getExportedTensor() const;
  bool isOnHost() const;
  /// Sub-byte elements in an unversioned capsule may be packed or padded.
  bool isAmbiguous() const;
  /// The tensor, without an owner.
  Tensor describe() const;

  const nb::dlpack::dltensor *tensor = nullptr;
  bool versioned = false;
  uint64_t flags = 0;
  void *manager = nullptr;
  void *deleter = nullptr;

private:
  Capsule() = default;
  template <typename Managed> void read(const Managed &managed);
};

/// Consumes `capsule`. Its deleter runs when the result is destroyed.
std::shared_ptr<Memory> consumeCapsule(nb::handle capsule);

/// The reason that exporting `tensor` requires a copy; null if it does not.
const char *getExportCopyReason(const Tensor &tensor);

nb::object exportCapsule(Tensor tensor, bool versioned, bool copied);

} // namespace mlir_weights
