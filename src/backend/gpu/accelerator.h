// This is all that the GPU back end needs of a GPU. CUDA and the tests' simulation provide it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "backend/gpu/jobs.h"

namespace shardwise::gpu {

/// A queue is a CUDA stream, and runs asynchronously. kWork is the caller's, and gets the kernels.
enum class Queue : std::uint8_t { kWork, kDownload, kUpload };

/// A mark is a point in a queue, like a CUDA event.
class Mark {
 public:
  virtual ~Mark() = default;

  /// Returns once the queue has got there.
  virtual void wait() = 0;
};

/// Every call throws Error, with the cause, if the device fails.
class Accelerator {
 public:
  virtual ~Accelerator() = default;

  [[nodiscard]] virtual std::string describe() const = 0;

  /// The memory is not cleared. It is allocated and freed in the order of kWork, so it may be
  /// dropped while kernels that use it are still to run, but not while other queues do.
  virtual std::shared_ptr<void> allocate(std::int64_t bytes) = 0;

  /// Returns host memory that transfer() can use.
  virtual std::shared_ptr<void> allocate_pinned(std::int64_t bytes) = 0;

  virtual void launch(const Launch& launch) = 0;

  /// Copies between device memory and pinned memory, in the queue's direction.
  virtual void transfer(Queue queue, void* to, const void* from, std::int64_t bytes) = 0;

  /// Waits for kWork, and fills any host memory.
  virtual void read(std::span<std::byte> to, const void* from) = 0;

  /// What is put in `later` from now on waits for all that is in `earlier` now.
  virtual void follow(Queue later, Queue earlier) = 0;

  virtual std::unique_ptr<Mark> mark(Queue queue) = 0;

  /// Holds the caller's stream up until `mark`. If kWork has been on another stream since, any
  /// other call would hold it up for all of that.
  virtual void wait_for(Mark& mark) = 0;
};

/// The GPUs of this process. Throws InvalidInput if they cannot be used.
class Platform {
 public:
  virtual ~Platform() = default;

  /// Returns the number of the GPU that has this memory, if any has.
  [[nodiscard]] virtual std::optional<int> device_of(const void* memory) const = 0;
  [[nodiscard]] virtual int current_device() const = 0;

  virtual std::unique_ptr<Accelerator> open(int device) = 0;
};

/// What Device::kCuda stands for: CUDA, unless a test has put another platform in its place.
Platform& platform();

/// A null pointer restores CUDA.
void replace_platform(Platform* other);

}  // namespace shardwise::gpu
