#include "mlir-weights/Core/Tasks.h"

#include "mlir-weights/Core/ThreadPool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>

namespace mlir_weights {
namespace {

using Clock = std::chrono::steady_clock;

/// A check may wait for the GIL, so it is not made after every task.
constexpr std::chrono::milliseconds kCheckInterval{15};
/// Amortizes the cost of reading the clock.
constexpr int64_t kTasksPerClockRead = 4;
/// An interrupt takes precedence over the failure of any task.
constexpr int64_t kInterruptIndex = -1;

std::atomic<void (*)()> interruptCheck{nullptr};

class TaskLoop {
public:
  TaskLoop(int64_t count, const std::function<void(int64_t)> &body)
      : body(body), failedIndex(count) {}

  void runTask(int64_t task) {
    if (task > failedIndex.load(std::memory_order_relaxed))
      return;
    int64_t index = task;
    try {
      body(task);
      index = kInterruptIndex;
      if (task % kTasksPerClockRead == 0 &&
          std::this_thread::get_id() == caller)
        checkInterrupt();
    } catch (...) {
      std::scoped_lock lock(mutex);
      if (index < failedIndex) {
        failedIndex = index;
        error = std::current_exception();
      }
    }
  }

  void rethrowError() const {
    if (error)
      std::rethrow_exception(error);
  }

private:
  void checkInterrupt() {
    void (*check)() = interruptCheck;
    if (check && Clock::now() - lastCheck >= kCheckInterval) {
      check();
      lastCheck = Clock::now();
    }
  }

  const std::function<void(int64_t)> &body;
  const std::thread::id caller = std::this_thread::get_id();
  Clock::time_point lastCheck = Clock::now();
  std::atomic<int64_t> failedIndex;
  std::mutex mutex;
  std::exception_ptr error;
};

} // namespace

void setInterruptCheck(void (*check)()) { interruptCheck = check; }

void runTasks(int64_t count, int64_t bytes,
              const std::function<void(int64_t)> &body) {
  if (count == 1)
    return body(0);
  TaskLoop loop(count, body);
  parallelFor(count, bytes, [&](int64_t task) { loop.runTask(task); });
  loop.rethrowError();
}

void runRanges(int64_t elementCount, int64_t bytes,
               const std::function<void(int64_t, int64_t)> &body) {
  runTasks(divideUp(elementCount, kTaskElements), bytes, [&](int64_t task) {
    int64_t first = task * kTaskElements;
    body(first, std::min(kTaskElements, elementCount - first));
  });
}

} // namespace mlir_weights
