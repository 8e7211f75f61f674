#include "mlir-weights/Core/Memory.h"

#include "mlir-weights/Core/Platform.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>
#include <string>

namespace mlir_weights {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

int64_t alignUp(int64_t value, int64_t alignment) {
  return (value + alignment - 1) / alignment * alignment;
}

/// malloc returns huge-page-aligned blocks to the kernel. The last one is
/// cached, as each temporary of the same size would otherwise fault it in.
struct CachedBlock {
  int64_t size;
};
std::atomic<CachedBlock *> cachedBlock{nullptr};
constexpr int64_t kMaxCachedSize = 8 * kHugePage;

class OutOfMemory final : public std::bad_alloc {
public:
  explicit OutOfMemory(int64_t size)
      : message("cannot allocate " + std::to_string(size) +
                " bytes for a tensor. Free some memory, or pass the sources "
                "through donatable() to release them along the way.") {}
  const char *what() const noexcept override { return message.c_str(); }

private:
  std::string message;
};

class Allocation final : public Memory {
public:
  Allocation(int64_t size, int64_t alignment);
  ~Allocation() override;
  char *data() const { return static_cast<char *>(pointer); }

private:
  void *pointer = nullptr;
  /// Zero unless the block is worth keeping for the next allocation.
  int64_t cacheSize = 0;
};

/// A mapping of its own, as slices discard pages, which must not be malloc's.
class ArenaBlock final : public Memory {
public:
  explicit ArenaBlock(int64_t size)
      : mappedSize(size + kHugePage), address(mapAnonymousMemory(mappedSize)) {
    if (!address)
      throw OutOfMemory(size);
    adviseHugePages(data(), size);
  }
  ~ArenaBlock() override { unmapMemory(address, mappedSize); }

  char *data() const {
    const auto start = reinterpret_cast<intptr_t>(address);
    return address + (alignUp(start, kHugePage) - start);
  }

private:
  int64_t mappedSize;
  char *address;
};

/// Whole pages of an arena's block.
class ArenaSlice final : public Memory {
public:
  ArenaSlice(std::shared_ptr<Memory> block, char *start, int64_t size)
      : block(std::move(block)), start(start), size(size) {}
  ~ArenaSlice() override { discardPages(start, size); }

private:
  std::shared_ptr<Memory> block;
  char *start;
  int64_t size;
};

} // namespace

Allocation::Allocation(int64_t size, int64_t alignment) {
  // Page faults bound a large conversion, and a huge page takes one in 512.
  const bool isHuge = size >= kHugePage;
  if (isHuge && size <= kMaxCachedSize && alignment <= kHugePage) {
    cacheSize = size;
    if (CachedBlock *last = cachedBlock.exchange(nullptr)) {
      if (last->size == size) {
        pointer = last;
        return;
      }
      std::free(last);
    }
  }
  alignment = std::max<int64_t>(alignment, isHuge ? kHugePage : 64);
  pointer = allocateHeapMemory(std::max<int64_t>(size, 1), alignment);
  if (!pointer)
    throw OutOfMemory(size);
  if (isHuge)
    adviseHugePages(pointer, size);
}

Allocation::~Allocation() {
  std::free(cacheSize
                ? cachedBlock.exchange(new (pointer) CachedBlock{cacheSize})
                : pointer);
}

OwnedBytes allocateAligned(int64_t size, int64_t alignment) {
  auto allocation = std::make_shared<Allocation>(size, alignment);
  char *data = allocation->data();
  return {data, std::move(allocation)};
}

OwnedBytes Arena::allocate(int64_t size, int64_t alignment) {
  constexpr int64_t kMaxSliceSize = 16 * kHugePage;
  constexpr int64_t kSlicesPerBlock = 8;
  const int64_t pageSize = getPageSize();
  // A slice must waste little of its last page, and the first must not turn a
  // small job's kilobytes into a huge page.
  const bool isEligible =
      size >= 4 * pageSize && size <= kMaxSliceSize && alignment <= pageSize;
  totalSize += isEligible ? size : 0;
  if (!isEligible || totalSize < kHugePage)
    return allocateAligned(size, alignment);
  size = alignUp(size, pageSize);
  if (size > capacity - usedSize) {
    // The unused part of a block costs only address space.
    const int64_t blockSize =
        std::clamp(std::max(totalSize, kSlicesPerBlock * size), kMaxSliceSize,
                   kSlicesPerBlock * kMaxSliceSize);
    auto newBlock = std::make_shared<ArenaBlock>(blockSize);
    block = {newBlock->data(), newBlock};
    capacity = blockSize;
    usedSize = 0;
  }
  char *start = block.first + usedSize;
  usedSize += size;
  return {start, std::make_shared<ArenaSlice>(block.second, start, size)};
}

} // namespace mlir_weights
