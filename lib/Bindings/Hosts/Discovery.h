/// Finds the host and the context that a call is for.

#pragma once

#include "Hosts/Host.h"

namespace mlir_weights {

/// The host that has `object` as an instance of its class `member`, or null.
Host *findHost(nb::handle object, const nb::handle Host::*member);

/// The context of a type, attribute, module or operation; or a context itself.
Context getContext(nb::handle object);

/// The context given, which `type` must belong to; else that of `type`; else
/// the current one. Either argument may be None.
Context chooseContext(nb::handle context, nb::handle type);

} // namespace mlir_weights
