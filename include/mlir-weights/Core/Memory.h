/// Ownership of the bytes behind a tensor.

#pragma once

#include <cstdint>
#include <memory>
#include <utility>

namespace mlir_weights {

/// Keeps bytes alive. It may be destroyed on any thread.
class Memory {
public:
  Memory() = default;
  Memory(const Memory &) = delete;
  Memory &operator=(const Memory &) = delete;
  virtual ~Memory() = default;

  /// Throws if the bytes are no longer safe to read.
  virtual void check() const {}

  /// Stops the producer from moving the bytes. The producer may notice, so this
  /// is called only for a view that outlives the call that made it.
  virtual void pin() {}
};

using OwnedBytes = std::pair<char *, std::shared_ptr<Memory>>;

/// Uninitialized bytes: at least 64-byte aligned, and on huge pages if large.
OwnedBytes allocateAligned(int64_t size, int64_t alignment);

/// Packs long-lived allocations into shared huge pages, which most weights are
/// too small to fill. Each is freed independently. Not thread-safe.
class Arena {
public:
  OwnedBytes allocate(int64_t size, int64_t alignment);

private:
  OwnedBytes block;
  int64_t capacity = 0, usedSize = 0, totalSize = 0;
};

} // namespace mlir_weights
