/// Every call to the operating system. Each Linux feature has a POSIX fallback,
/// which MLIR_WEIGHTS_POSIX_ONLY=1 forces.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

namespace mlir_weights {

// The environment, libraries and threads.

/// Returns `fallback` if the variable is unset or empty.
const char *getEnvironmentVariable(const char *name, const char *fallback);

/// The handle of a library that the process has loaded, or null.
void *findLoadedLibrary(const char *path);
/// Searches `library` and the libraries that it links. Null if it is absent.
void *findSymbol(void *library, const char *name);

/// Any of the handlers may be null.
void registerForkHandlers(void (*prepare)(), void (*parent)(), void (*child)());
[[noreturn]] void suspendThreadForever();

/// The CPUs that the affinity mask and the cgroups' quotas allow.
int getAvailableCpuCount();

// Anonymous memory.

int64_t getPageSize();
/// Null on failure. The result is released with std::free.
void *allocateHeapMemory(int64_t size, int64_t alignment);
/// Null on failure. The result is released with `unmapMemory`.
char *mapAnonymousMemory(int64_t size);
void unmapMemory(void *address, int64_t size);
void adviseHugePages(void *address, int64_t size);
/// Returns whole pages of `mapAnonymousMemory` to the operating system.
void discardPages(void *address, int64_t size);

// Files.

/// Owns a file descriptor, or none.
class FileDescriptor {
public:
  FileDescriptor() = default;
  explicit FileDescriptor(int number) : number(number) {}
  FileDescriptor(FileDescriptor &&other) noexcept
      : number(std::exchange(other.number, -1)) {}
  FileDescriptor &operator=(FileDescriptor other) noexcept {
    std::swap(number, other.number);
    return *this;
  }
  ~FileDescriptor();

  int get() const { return number; }
  explicit operator bool() const { return number >= 0; }

private:
  int number = -1;
};

struct FileStatus {
  /// The device and the inode.
  std::pair<uint64_t, uint64_t> id;
  int64_t size = 0;
  /// In seconds and nanoseconds.
  std::pair<int64_t, int64_t> modificationTime;
};

/// Empty on failure, with the cause in errno.
std::optional<FileStatus> getFileStatus(int descriptor);
std::optional<FileStatus> getFileStatus(const std::string &path);

FileDescriptor duplicateDescriptor(int descriptor);
/// The number of descriptors that the process may have open.
int64_t getDescriptorLimit();
/// The number of mappings that the process may have.
int64_t getMappingLimit();

/// Maps a file copy-on-write. Null on failure, with the cause in errno.
char *mapFileMemory(int descriptor, int64_t size);

// Leases. Without them `acquireLease` fails, and the rest is never called.

/// Starts a thread that calls `handleBreak` whenever a lease that was given to
/// it may be breaking. Returns the thread's id, or 0 on failure.
int startLeaseThread(void (*handleBreak)());
/// Whether a lease on this file would see every write to it.
bool supportsLeases(int descriptor);
/// Opens the file again, with a read lease: a process that opens the file for
/// writing waits until `releaseLease`, or until the kernel's timeout.
FileDescriptor acquireLease(int descriptor, int threadId);
bool setLeaseThread(int lease, int threadId);
/// False once a writer is waiting.
bool isLeaseIntact(int lease);
/// False if the kernel's timeout had already removed the lease.
bool releaseLease(int lease);

/// Copies a file to an unnamed one: in `directory` if it fits there, otherwise
/// in the temporary directory.
FileDescriptor copyToUnnamedFile(int descriptor, int64_t size,
                                 const std::string &directory);
/// Atomically backs a mapping from `mapFileMemory` with `copy`, an equal file.
/// Pages that this process has modified keep their contents.
bool remapFileMemory(char *address, int64_t size, int copy);

} // namespace mlir_weights
