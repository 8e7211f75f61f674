/// From arrays to attributes. Every check is here, above both kinds of host.

#pragma once

#include "Arrays/Inputs.h"
#include "Attributes/Readback.h"

namespace mlir_weights {

struct ResourceOptions {
  nb::handle type = nb::none();
  nb::handle dtype = nb::none();
  Copy copy = Copy::IfNeeded;
  nb::handle alignment = nb::none();
  bool isMutable = false;
  nb::handle context = nb::none();
  Overflow overflow = Overflow::Raise;
};

/// `convertTensor`, for a result that is to become a blob of `context`.
Tensor convertForBlob(const Context &context, const Tensor &tensor,
                      const ElementType &type, ConversionOptions options);

nb::object buildResource(nb::handle array, nb::handle name,
                         const ResourceOptions &options);

nb::object buildDense(nb::handle array, nb::handle type, nb::handle dtype,
                      nb::handle context, Overflow overflow);

/// `items` yields (name, array).
nb::dict buildResources(nb::handle items, nb::handle dtype, Copy copy,
                        nb::handle context, Overflow overflow);

/// A resource of `type` on the bytes of `input`, which must be compatible with
/// it. They are copied only if MLIR cannot read them in place.
Ref bindArray(const Context &context, Input &input, nb::handle name,
              const Ref &type, const TensorType &description,
              int64_t alignment);

/// A resource of `type` that holds `blob` as it is. It is for blobs that MLIR
/// made, so their size is not checked against the type.
Ref bindBlob(const Context &context, const Ref &type, const std::string &name,
             const StoredBlob &blob);

/// One resource with no blob, as an attribute of each of `types`.
std::vector<Ref> declareResource(const Context &context,
                                 const std::vector<Ref> &types,
                                 const std::string &name);

} // namespace mlir_weights
