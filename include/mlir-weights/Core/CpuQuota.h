/// Parses the CPU quota of Linux's cgroups.

#pragma once

#include <optional>
#include <string>

namespace mlir_weights {

/// The smallest quota, in whole CPUs, of a process's cgroups (v1 or v2) and of
/// their ancestors. `processDirectory` is laid out as /proc/self is.
std::optional<int> readCpuQuota(const std::string &processDirectory);

} // namespace mlir_weights
