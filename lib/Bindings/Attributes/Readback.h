/// From attributes back to tensors.

#pragma once

#include "Hosts/Host.h"
#include "mlir-weights/Mlir/BytecodeScanner.h"

namespace mlir_weights {

/// The bytes of a resource, whatever its type says.
struct StoredBlob {
  const char *data;
  int64_t size, alignment;
  std::shared_ptr<Memory> memory;

  Tensor toTensor() const { return Tensor::fromBytes(data, size, memory); }
};

/// The registry entry of each `dense_resource`; null if we did not create it.
std::vector<Resource *> findResources(const Context &context,
                                      const std::vector<Ref> &attributes);

/// The blob of `attribute`, whose registry entry is `resource`; empty if it is
/// only declared.
std::optional<StoredBlob> readBlob(const Context &context, const Ref &attribute,
                                   const Resource *resource);

/// The blob of each resource of `op`, by key, from a scan of its bytecode.
std::vector<std::pair<std::string, std::optional<StoredBlob>>>
readAllBlobs(const Context &context, nb::handle op);

/// Throws unless `type` has a static shape and one of our element types.
TensorType requireTensorType(const Host &host, const Ref &type);

/// Throws unless `blob` exists and has the size of `type`.
Tensor viewBlob(const std::optional<StoredBlob> &blob, const TensorType &type,
                const std::string &name);

/// `memory` is null if the bytes live as long as the context.
Tensor viewDense(const Context &context, const Ref &attribute,
                 const TensorType &type);

/// Makes a tensor with a null `memory` hold the context.
void retainContext(const Context &context, Tensor &tensor);

Tensor viewAttribute(nb::handle attribute);

} // namespace mlir_weights
