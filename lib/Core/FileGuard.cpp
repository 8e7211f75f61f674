#include "mlir-weights/Core/FileGuard.h"

#include <algorithm>
#include <cerrno>
#include <map>
#include <memory>
#include <mutex>
#include <system_error>

namespace mlir_weights {
namespace {

/// Closes `file` if half of the descriptor limit is in use: a checkpoint may
/// have thousands of files.
FileDescriptor keepIfUnderLimit(FileDescriptor file) {
  return file.get() < getDescriptorLimit() / 2 ? std::move(file)
                                               : FileDescriptor();
}

FileStatus getStatusOrThrow(int descriptor, const std::string &path) {
  if (std::optional<FileStatus> status = getFileStatus(descriptor))
    return *status;
  throw std::system_error(errno, std::generic_category(), path);
}

/// At the kernel's limit every allocation fails, so an eighth is left free.
void checkMappingCount(int64_t count, const std::string &path) {
  const int64_t limit = getMappingLimit();
  if (count >= limit - limit / 8)
    throw std::system_error(
        ENOMEM, std::generic_category(),
        "cannot map " + path + ": " + std::to_string(count) +
            " files are mapped, and vm.max_map_count is " +
            std::to_string(limit) + ". Use fewer shards, or raise that limit");
}

} // namespace

/// The leases of the process. `mutex` also protects every guard's members.
class FileGuard::Table {
public:
  /// Never destroyed, as the lease thread outlives main().
  static Table &get() {
    static Table *instance = [] {
      registerForkHandlers([] { get().prepareFork(); },
                           [] { get().resumeParent(); },
                           [] { get().resumeChild(); });
      return new Table;
    }();
    return *instance;
  }

  int getThreadId() {
    if (threadId == 0)
      threadId = startLeaseThread([] {
        std::scoped_lock lock(get().mutex);
        get().handleBreaks();
      });
    return threadId;
  }

  std::mutex mutex;
  /// All mappings of a leased file share one guard, and so one descriptor.
  std::map<decltype(FileStatus::id), FileGuard *> leased;
  int64_t mappingCount = 0;

private:
  /// `visit` may remove its guard from `leased`.
  template <typename Visitor> void forEachLeased(Visitor visit) {
    for (auto next = leased.begin(); next != leased.end();)
      visit(*(next++)->second);
  }

  void handleBreaks() {
    forEachLeased([](FileGuard &guard) {
      if (!isLeaseIntact(guard.file.get()))
        guard.handleLeaseBreak();
    });
  }

  /// A child needs leases of its own, and they must exist before it does.
  void prepareFork() {
    mutex.lock();
    forEachLeased([&](FileGuard &guard) {
      guard.childLease = acquireLease(guard.file.get(), threadId);
      if (guard.childLease)
        return;
      // The child will poll, so an earlier utime must not count as a change.
      std::optional<FileStatus> current = guard.getCurrentStatus();
      if (current && isLeaseIntact(guard.file.get()))
        guard.status = *current;
      else
        guard.handleLeaseBreak();
    });
  }

  void resumeParent() {
    forEachLeased([](FileGuard &guard) { guard.childLease = {}; });
    mutex.unlock();
  }

  /// The new thread starts by handling the breaks that the parent's was sent.
  void resumeChild() {
    threadId = 0;
    forEachLeased([&](FileGuard &guard) {
      guard.file = std::move(guard.childLease);
      if (guard.file && setLeaseThread(guard.file.get(), getThreadId()))
        return;
      guard.file = {};
      guard.dropLease();
    });
    mutex.unlock();
  }

  int threadId = 0;
};

FileGuard::FileGuard(int descriptor, std::string path, const FileStatus &status)
    : path(std::move(path)), status(status) {
  Table &table = Table::get();
  if (supportsLeases(descriptor))
    file = keepIfUnderLimit(acquireLease(descriptor, table.getThreadId()));
  if (!file) {
    // Unlike `path`, a descriptor follows the file through renames.
    file = keepIfUnderLimit(duplicateDescriptor(descriptor));
    return;
  }
  // The file could change until the lease was granted.
  this->status = getStatusOrThrow(descriptor, this->path);
  table.leased[status.id] = this;
  isProtected = true;
}

FileGuard::~FileGuard() {
  if (isProtected && file) {
    // Closing is not enough while a child that has yet to exec shares `file`.
    releaseLease(file.get());
    dropLease();
  }
}

std::tuple<FileGuard *, char *, int64_t>
FileGuard::addMapping(int descriptor, const std::string &path) {
  Table &table = Table::get();
  std::scoped_lock lock(table.mutex);
  checkMappingCount(table.mappingCount, path);
  const FileStatus status = getStatusOrThrow(descriptor, path);
  auto found = table.leased.find(status.id);
  if (found != table.leased.end() &&
      !isLeaseIntact(found->second->file.get())) {
    found->second->handleLeaseBreak();
    found = table.leased.end();
  }
  std::unique_ptr<FileGuard> newGuard;
  if (found == table.leased.end())
    newGuard.reset(new FileGuard(descriptor, path, status));
  FileGuard *guard = newGuard ? newGuard.get() : found->second;

  const int64_t size = guard->status.size;
  if (size == 0)
    return {};
  char *address = mapFileMemory(descriptor, size);
  if (!address) {
    const int error = errno;
    throw std::system_error(
        error, std::generic_category(),
        "cannot map " + path +
            (error == ENOMEM ? " within vm.max_map_count and ulimit -v" : ""));
  }
  guard->addresses.insert(address);
  ++table.mappingCount;
  return {newGuard ? newGuard.release() : guard, address, size};
}

void FileGuard::removeMapping(FileGuard *guard, char *address) {
  Table &table = Table::get();
  std::scoped_lock lock(table.mutex);
  unmapMemory(address, guard->status.size);
  guard->addresses.erase(address);
  --table.mappingCount;
  if (guard->addresses.empty())
    delete guard;
}

std::optional<FileStatus> FileGuard::getCurrentStatus() const {
  std::optional<FileStatus> current =
      file ? getFileStatus(file.get()) : getFileStatus(path);
  return current && current->id == status.id ? current : std::nullopt;
}

/// Deleting the file or renaming another over it leaves the mappings valid.
bool FileGuard::isChanged(const std::optional<FileStatus> &current) const {
  return current && (current->size != status.size ||
                     current->modificationTime != status.modificationTime);
}

std::optional<int64_t> FileGuard::pollFile() const {
  // This waits for a copy that is in progress.
  std::scoped_lock lock(Table::get().mutex);
  if (isProtected)
    return std::nullopt;
  std::optional<FileStatus> current = getCurrentStatus();
  if (current && isChanged(current))
    return current->size;
  return std::nullopt;
}

void FileGuard::dropLease() {
  isProtected = false;
  Table::get().leased.erase(status.id);
}

void FileGuard::handleLeaseBreak() {
  dropLease();
  // The lease may have timed out, as it does while the process is stopped, and
  // the pages beyond the end of a truncated file must not be read.
  auto isComplete = [&](const std::optional<FileStatus> &current) {
    return current && current->size == status.size;
  };
  FileDescriptor copy;
  if (isComplete(getCurrentStatus()))
    copy = copyToUnnamedFile(file.get(), status.size,
                             path.substr(0, path.rfind('/') + 1));
  const bool isMoved =
      copy && isComplete(getCurrentStatus()) &&
      std::all_of(addresses.begin(), addresses.end(), [&](char *address) {
        return remapFileMemory(address, status.size, copy.get());
      });

  // If the lease lasted until now, a new modification time came from utime.
  const std::optional<FileStatus> current = getCurrentStatus();
  if (current && releaseLease(file.get()) && isComplete(current))
    status = *current;
  if (isMoved && !isChanged(current)) {
    file = {};
    isProtected = true;
  }
}

} // namespace mlir_weights
