#include "mlir-weights/Core/CpuQuota.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <limits>
#include <sstream>

namespace mlir_weights {
namespace {

constexpr int kUnlimited = std::numeric_limits<int>::max();

bool hasCpuController(const std::string &commaSeparatedList) {
  return ("," + commaSeparatedList + ",").find(",cpu,") != std::string::npos;
}

/// The process's cgroup in the v2 hierarchy, or in v1's for the CPU controller.
std::string readCgroupPath(const std::string &processDirectory, bool isV2) {
  std::ifstream file(processDirectory + "/cgroup");
  std::string id, controllers, path;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path))
    if (isV2 ? controllers.empty() : hasCpuController(controllers))
      return path;
  return {};
}

/// No quota is spelled "max" in v2, and -1 in v1.
int readDirectoryQuota(const std::string &directory, bool isV2) {
  int64_t quota = 0;
  int64_t period = 0;
  if (isV2) {
    std::ifstream(directory + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(directory + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(directory + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0)
    return kUnlimited;
  return static_cast<int>(
      std::min<int64_t>((quota - 1) / period + 1, kUnlimited));
}

/// `mount` is a line of mountinfo.
int readMountQuota(const std::string &processDirectory,
                   const std::string &mount) {
  std::istringstream fields(mount);
  std::string skipped, root, mountPoint, type, options;
  fields >> skipped >> skipped >> skipped >> root >> mountPoint;
  while (fields >> skipped && skipped != "-")
    ;
  fields >> type >> skipped >> options;
  const bool isV2 = type == "cgroup2";
  if (!isV2 && !(type == "cgroup" && hasCpuController(options)))
    return kUnlimited;

  // A container's mount shows only the subtree at `root`.
  std::string path = readCgroupPath(processDirectory, isV2) + "/";
  if (root.back() != '/')
    root += '/';
  if (path.compare(0, root.size(), root) != 0)
    return kUnlimited;
  path.erase(0, root.size() - 1);
  int quota = kUnlimited;
  for (size_t end = 0; end != std::string::npos; end = path.find('/', end + 1))
    quota = std::min(
        quota, readDirectoryQuota(mountPoint + path.substr(0, end), isV2));
  return quota;
}

} // namespace

std::optional<int> readCpuQuota(const std::string &processDirectory) {
  std::ifstream mounts(processDirectory + "/mountinfo");
  int quota = kUnlimited;
  for (std::string mount; std::getline(mounts, mount);)
    quota = std::min(quota, readMountQuota(processDirectory, mount));
  return quota == kUnlimited ? std::nullopt : std::optional<int>(quota);
}

} // namespace mlir_weights
