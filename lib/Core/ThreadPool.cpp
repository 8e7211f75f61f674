#include "mlir-weights/Core/ThreadPool.h"

#include "mlir-weights/Core/Platform.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

namespace mlir_weights {
namespace {

/// With less work than this, a thread costs more to involve than it saves.
constexpr int64_t kBytesPerThread = int64_t{192} << 10;
/// Jobs come in bursts, so a worker spins for this long before it sleeps.
constexpr std::chrono::microseconds kSpinTime{100};

/// Each thread starts on a contiguous partition, so that two rarely fault on
/// one huge page, and then steals from the others. No thread waits for a late
/// one.
class Job {
public:
  Job(int64_t count, int threads, const std::function<void(int64_t)> &body)
      : partitions(threads), body(body) {
    for (int i = 0; i < threads; ++i) {
      partitions[i].next = count * i / threads;
      partitions[i].end = count * (i + 1) / threads;
    }
  }

  void run(size_t thread) {
    for (size_t i = 0; thread < partitions.size() && i < partitions.size();
         ++i) {
      Partition &partition = partitions[(thread + i) % partitions.size()];
      for (int64_t task = partition.next++; task < partition.end;
           task = partition.next++)
        body(task);
    }
  }

private:
  struct alignas(64) Partition {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };
  std::vector<Partition> partitions;
  const std::function<void(int64_t)> &body;
};

class Pool {
public:
  /// If the pool is busy, the calling thread runs the whole job.
  void run(Job &job, int threads) {
    std::unique_lock<std::mutex> jobLock(jobMutex, std::try_to_lock);
    if (!jobLock)
      return job.run(0);
    startWorkers(threads - 1);
    currentJob = &job;
    {
      std::scoped_lock lock(mutex);
      ++generation;
    }
    jobPosted.notify_all();
    job.run(0);
    currentJob = nullptr;
    while (activeWorkers != 0)
      std::this_thread::yield();
  }

private:
  void startWorkers(int requestedCount) {
    try {
      for (; workerCount < requestedCount; ++workerCount)
        std::thread([this, id = workerCount + 1] { runWorker(id); }).detach();
    } catch (const std::system_error &) {
      return; // The existing threads steal the remaining partitions.
    }
  }

  [[noreturn]] void runWorker(int id) {
    for (uint64_t seenGeneration = 0;;) {
      auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (generation == seenGeneration &&
             std::chrono::steady_clock::now() < deadline)
        ;
      if (generation == seenGeneration) {
        std::unique_lock<std::mutex> lock(mutex);
        jobPosted.wait(lock, [&] { return generation != seenGeneration; });
      }
      seenGeneration = generation;
      ++activeWorkers;
      if (Job *job = currentJob)
        job->run(id);
      --activeWorkers;
    }
  }

  std::mutex jobMutex, mutex;
  std::condition_variable jobPosted;
  std::atomic<Job *> currentJob{nullptr};
  std::atomic<uint64_t> generation{0};
  std::atomic<int> activeWorkers{0};
  int workerCount = 0;
};

/// Never destroyed, as its threads outlive main(). A forked child has none of
/// them, and creates a new pool.
Pool &getPool() {
  static Pool *instance = [] {
    registerForkHandlers(nullptr, nullptr, [] { instance = new Pool; });
    return new Pool;
  }();
  return *instance;
}

} // namespace

int getThreadCount() {
  long threads = getAvailableCpuCount();
  if (const char *text =
          getEnvironmentVariable("MLIR_WEIGHTS_NUM_THREADS", nullptr)) {
    char *end = nullptr;
    long limit = std::strtol(text, &end, 10);
    if (*end || limit < 1)
      throw std::invalid_argument(
          std::string("MLIR_WEIGHTS_NUM_THREADS is '") + text +
          "'. Set it to a positive integer, or unset it.");
    threads = std::min(threads, limit);
  }
  return static_cast<int>(threads);
}

void parallelFor(int64_t count, int64_t bytes,
                 const std::function<void(int64_t)> &body) {
  int64_t requestedCount = std::min(count, bytes / kBytesPerThread);
  int threads = requestedCount < 2 ? 1
                                   : static_cast<int>(std::min<int64_t>(
                                         requestedCount, getThreadCount()));
  if (threads < 2) {
    for (int64_t task = 0; task < count; ++task)
      body(task);
    return;
  }
  Job job(count, threads, body);
  getPool().run(job, threads);
}

} // namespace mlir_weights
