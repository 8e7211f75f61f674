/// Keeps the mappings of one file valid when a program overwrites it in place.
///
/// With a lease, the writer waits while a dedicated thread moves the mappings
/// to a private copy. Without one, a change is only detected, from the file's
/// size and modification time.

#pragma once

#include "mlir-weights/Core/Platform.h"

#include <atomic>
#include <tuple>
#include <unordered_set>

namespace mlir_weights {

class FileGuard {
public:
  /// Maps a whole file. Returns its guard, the address and the size; all are
  /// null for an empty file. Throws std::system_error.
  static std::tuple<FileGuard *, char *, int64_t>
  addMapping(int descriptor, const std::string &path);
  /// Unmaps `address`. `guard` is deleted with its last mapping.
  static void removeMapping(FileGuard *guard, char *address);

  /// The file's new size, if the mappings no longer hold its original bytes.
  std::optional<int64_t> findChange() const {
    // Read for each tensor, so the common case makes no system call.
    return isProtected ? std::nullopt : pollFile();
  }

  FileGuard(const FileGuard &) = delete;
  FileGuard &operator=(const FileGuard &) = delete;
  ~FileGuard();

private:
  class Table;

  FileGuard(int descriptor, std::string path, const FileStatus &status);
  std::optional<int64_t> pollFile() const;
  /// The status of the mapped file, if it is still reachable.
  std::optional<FileStatus> getCurrentStatus() const;
  bool isChanged(const std::optional<FileStatus> &current) const;
  void handleLeaseBreak();
  /// Forgets the lease, without releasing it.
  void dropLease();

  std::string path;
  FileStatus status;
  /// Holds the lease, if there is one. Absent when descriptors are scarce.
  FileDescriptor file;
  /// The lease of a child process, during a fork.
  FileDescriptor childLease;
  std::unordered_set<char *> addresses;
  /// The mappings are leased, or have been moved to a valid copy.
  std::atomic<bool> isProtected{false};
};

} // namespace mlir_weights
