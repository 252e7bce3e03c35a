#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/gpu/accelerator.h"

namespace shardwise::gpu {

/// Lets the CPU work on device memory, which comes and goes in a few pinned buffers. While the CPU
/// has one of them, later ones are on their way down and earlier ones on their way up.
///
/// Call begin(); then for each batch add() until there is no room(), and submit(); then finish().
class PinnedPipeline {
 public:
  /// A view takes at most this much beyond its bytes.
  static constexpr std::int64_t kPadding = 64;

  PinnedPipeline(Accelerator& accelerator, std::int64_t buffer_bytes)
      : accelerator_(accelerator), buffer_bytes_(buffer_bytes) {}
  PinnedPipeline(const PinnedPipeline&) = delete;
  PinnedPipeline& operator=(const PinnedPipeline&) = delete;
  ~PinnedPipeline() { abandon(); }

  /// Views that are added from now on see the results of all kernels so far.
  void begin();

  /// Returns the bytes left in the open batch. If there is none, opens one of at least `least`.
  std::int64_t room(std::int64_t least);

  /// Returns a host view that stands for `on_device` while the batch's work runs.
  TensorView add(const TensorView& on_device, Access access);

  /// Ends a batch. Its `work` runs, after that of earlier batches, when a buffer is needed or at
  /// finish(). Until then kernels must not change what it reads.
  void submit(std::function<void()> work);

  /// Runs all work. Kernels from now on see what it wrote; the host does not wait for that.
  void finish();

  /// Drops all work, after a failure.
  void abandon() noexcept;

 private:
  static constexpr std::size_t kBuffers = 8;

  struct Batch {
    TensorView pinned;
    std::int64_t used = 0;
    bool downloads = false;
    /// Keeps device memory alive.
    std::vector<TensorView> sources = {};
    std::vector<Copy> uploads = {};
    std::function<void()> work = {};
    /// The end of its transfers down or up, while any may be under way.
    std::unique_ptr<Mark> arrival = {};
  };

  void work_on_oldest();

  Accelerator& accelerator_;
  std::int64_t buffer_bytes_;
  /// The oldest are first: finished batches, then submitted ones, then the one being filled.
  std::deque<Batch> batches_;
  std::size_t worked_ = 0;
  bool filling_ = false;
  bool uploading_ = false;
};

}  // namespace shardwise::gpu
