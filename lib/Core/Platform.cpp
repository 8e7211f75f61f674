#include "mlir-weights/Core/Platform.h"

#include "mlir-weights/Core/CpuQuota.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <string_view>

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __linux__
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <future>
#include <system_error>
#include <thread>

#include <linux/magic.h>
#include <sched.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#endif

namespace mlir_weights {
namespace {

bool isPosixOnly() {
  static const bool isForced =
      getEnvironmentVariable("MLIR_WEIGHTS_POSIX_ONLY", "0") ==
      std::string_view("1");
  return isForced;
}

char *mapPrivate(void *address, int64_t size, int protection, int flags,
                 int descriptor) {
  void *result =
      mmap(address, size, protection, MAP_PRIVATE | flags, descriptor, 0);
  return result == MAP_FAILED ? nullptr : static_cast<char *>(result);
}

std::optional<FileStatus> convertStatus(int result, const struct stat &status) {
  if (result != 0)
    return std::nullopt;
#ifdef __APPLE__
  const timespec &time = status.st_mtimespec;
#else
  const timespec &time = status.st_mtim;
#endif
  return FileStatus{{status.st_dev, status.st_ino},
                    status.st_size,
                    {time.tv_sec, time.tv_nsec}};
}

} // namespace

const char *getEnvironmentVariable(const char *name, const char *fallback) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): we never write the environment.
  const char *value = std::getenv(name);
  return value && *value ? value : fallback;
}

void *findLoadedLibrary(const char *path) {
  return dlopen(path, RTLD_NOW | (isPosixOnly() ? RTLD_LOCAL : RTLD_NOLOAD));
}

void *findSymbol(void *library, const char *name) {
  return dlsym(library, name);
}

void registerForkHandlers(void (*prepare)(), void (*parent)(),
                          void (*child)()) {
  pthread_atfork(prepare, parent, child);
}

void suspendThreadForever() {
  for (;;)
    pause();
}

int getAvailableCpuCount() {
  static const int onlineCount =
      static_cast<int>(std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L));
#ifdef __linux__
  if (!isPosixOnly()) {
    static const int quota = readCpuQuota("/proc/self").value_or(onlineCount);
    cpu_set_t allowed;
    const bool hasMask = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    return std::min(hasMask ? CPU_COUNT(&allowed) : onlineCount, quota);
  }
#endif
  return onlineCount;
}

int64_t getPageSize() {
  static const int64_t size = sysconf(_SC_PAGESIZE);
  return size;
}

void *allocateHeapMemory(int64_t size, int64_t alignment) {
  void *pointer = nullptr;
  return posix_memalign(&pointer, alignment, size) == 0 ? pointer : nullptr;
}

char *mapAnonymousMemory(int64_t size) {
  return mapPrivate(nullptr, size, PROT_READ | PROT_WRITE, MAP_ANON, -1);
}

void unmapMemory(void *address, int64_t size) { munmap(address, size); }

void adviseHugePages([[maybe_unused]] void *address,
                     [[maybe_unused]] int64_t size) {
#ifdef __linux__
  if (!isPosixOnly())
    madvise(address, size, MADV_HUGEPAGE);
#endif
}

void discardPages(void *address, int64_t size) {
#ifdef __linux__
  if (!isPosixOnly()) {
    madvise(address, size, MADV_DONTNEED);
    return;
  }
#endif
  mapPrivate(address, size, PROT_READ | PROT_WRITE, MAP_ANON | MAP_FIXED, -1);
}

FileDescriptor::~FileDescriptor() {
  if (number >= 0)
    close(number);
}

std::optional<FileStatus> getFileStatus(int descriptor) {
  struct stat status = {};
  return convertStatus(fstat(descriptor, &status), status);
}

std::optional<FileStatus> getFileStatus(const std::string &path) {
  struct stat status = {};
  return convertStatus(stat(path.c_str(), &status), status);
}

FileDescriptor duplicateDescriptor(int descriptor) {
  return FileDescriptor(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
}

int64_t getDescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int64_t>(
      std::min<rlim_t>(limit.rlim_cur, std::numeric_limits<int>::max()));
}

int64_t getMappingLimit() {
  static const int64_t limit = [] {
    int64_t count = 0;
    const bool isKnown =
        !isPosixOnly() && std::ifstream("/proc/sys/vm/max_map_count") >> count;
    return isKnown ? count : std::numeric_limits<int64_t>::max();
  }();
  return limit;
}

char *mapFileMemory(int descriptor, int64_t size) {
  // Writable, so that a framework that ignores the read-only flag does not
  // crash. Strict overcommit may allow only reading.
  const int flags = isPosixOnly() ? 0 : MAP_NORESERVE;
  char *address =
      mapPrivate(nullptr, size, PROT_READ | PROT_WRITE, flags, descriptor);
  return address ? address
                 : mapPrivate(nullptr, size, PROT_READ, flags, descriptor);
}

#ifdef __linux__

namespace {

/// Sent to the lease thread alone. Unlike SIGIO, it is ignored by default.
constexpr int kLeaseSignal = SIGURG;

bool copyFileContents(int source, int target, int64_t size) {
  // copy_file_range shares blocks where it can, but stays in one file system.
  off_t offset = 0;
  while (offset < size && copy_file_range(source, &offset, target, nullptr,
                                          size - offset, 0) > 0)
    ;
  while (offset < size && sendfile(target, source, &offset, size - offset) > 0)
    ;
  return offset == size;
}

/// Copies each page of `source` that is no longer backed by its file.
void copyModifiedPages(const char *source, char *target, int64_t size) {
  constexpr uint64_t kPresent = uint64_t{1} << 63;
  constexpr uint64_t kSwapped = uint64_t{1} << 62;
  constexpr uint64_t kFileBacked = uint64_t{1} << 61;
  constexpr int64_t kBatchSize = 512;
  const FileDescriptor pagemap(
      open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  const int64_t pageSize = getPageSize();
  std::array<uint64_t, kBatchSize> entries = {};
  for (int64_t offset = 0; offset < size; offset += pageSize) {
    const int64_t index = offset / pageSize % kBatchSize;
    const auto page = reinterpret_cast<uintptr_t>(source + offset) / pageSize;
    // Without the page map, every page is compared.
    if (index == 0) {
      entries.fill(kPresent);
      std::ignore = pread(pagemap.get(), entries.data(), sizeof entries,
                          static_cast<off_t>(page * sizeof(uint64_t)));
    }
    if (entries[index] & (kPresent | kSwapped) &&
        !(entries[index] & kFileBacked) &&
        std::memcmp(source + offset, target + offset, pageSize) != 0)
      std::memcpy(target + offset, source + offset, pageSize);
  }
}

} // namespace

int startLeaseThread(void (*handleBreak)()) {
  std::promise<int> started;
  std::future<int> threadId = started.get_future();
  auto waitForBreaks = [handleBreak, started = std::move(started)]() mutable {
    pthread_setname_np(pthread_self(), "mlir-weights");
    started.set_value(static_cast<int>(syscall(SYS_gettid)));
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, kLeaseSignal);
    for (int number = 0;; sigwait(&signals, &number))
      handleBreak();
  };
  // The thread inherits this mask, so it runs none of the process's handlers.
  sigset_t allSignals, previousMask;
  sigfillset(&allSignals);
  pthread_sigmask(SIG_SETMASK, &allSignals, &previousMask);
  bool isStarted = true;
  try {
    std::thread(std::move(waitForBreaks)).detach();
  } catch (const std::system_error &) {
    isStarted = false;
  }
  pthread_sigmask(SIG_SETMASK, &previousMask, nullptr);
  return isStarted ? threadId.get() : 0;
}

bool supportsLeases(int descriptor) {
  // Network and FUSE file systems grant leases that remote writers bypass.
  constexpr uint32_t kZfs = 0x2FC12FC1, kXfs = 0x58465342;
  constexpr std::array<uint32_t, 7> kLocalFileSystems = {EXT4_SUPER_MAGIC,
                                                         BTRFS_SUPER_MAGIC,
                                                         F2FS_SUPER_MAGIC,
                                                         TMPFS_MAGIC,
                                                         OVERLAYFS_SUPER_MAGIC,
                                                         kXfs,
                                                         kZfs};
  struct statfs status = {};
  return !isPosixOnly() && fstatfs(descriptor, &status) == 0 &&
         std::count(kLocalFileSystems.begin(), kLocalFileSystems.end(),
                    static_cast<uint32_t>(status.f_type)) != 0;
}

FileDescriptor acquireLease(int descriptor, int threadId) {
  // A duplicate would share the lease with the mapping, which a child inherits.
  const std::string path = "/proc/self/fd/" + std::to_string(descriptor);
  FileDescriptor lease(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  // Without an owner, F_SETLEASE would direct the signal at the whole process.
  if (lease && setLeaseThread(lease.get(), threadId) &&
      fcntl(lease.get(), F_SETSIG, kLeaseSignal) == 0 &&
      fcntl(lease.get(), F_SETLEASE, F_RDLCK) == 0)
    return lease;
  return {};
}

bool setLeaseThread(int lease, int threadId) {
  const f_owner_ex owner = {F_OWNER_TID, threadId};
  return threadId != 0 && fcntl(lease, F_SETOWN_EX, &owner) == 0;
}

bool isLeaseIntact(int lease) { return fcntl(lease, F_GETLEASE) == F_RDLCK; }

bool releaseLease(int lease) { return fcntl(lease, F_SETLEASE, F_UNLCK) == 0; }

FileDescriptor copyToUnnamedFile(int descriptor, int64_t size,
                                 const std::string &directory) {
  static const std::string temporaryDirectory =
      getEnvironmentVariable("TMPDIR", "/tmp");
  for (const std::string *path : {&directory, &temporaryDirectory}) {
    FileDescriptor copy(
        open(path->c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR));
    if (copy && copyFileContents(descriptor, copy.get(), size))
      return copy;
  }
  return {};
}

bool remapFileMemory(char *address, int64_t size, int copy) {
  char *replacement =
      mapPrivate(nullptr, size, PROT_READ | PROT_WRITE, MAP_NORESERVE, copy);
  if (!replacement)
    return false;
  copyModifiedPages(address, replacement, size);
  if (mremap(replacement, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, address) !=
      MAP_FAILED)
    return true;
  unmapMemory(replacement, size);
  return false;
}

#else

int startLeaseThread(void (*)()) { return 0; }
bool supportsLeases(int) { return false; }
FileDescriptor acquireLease(int, int) { return {}; }
bool setLeaseThread(int, int) { return false; }
bool isLeaseIntact(int) { return false; }
bool releaseLease(int) { return false; }
FileDescriptor copyToUnnamedFile(int, int64_t, const std::string &) {
  return {};
}
bool remapFileMemory(char *, int64_t, int) { return false; }

#endif

} // namespace mlir_weights
