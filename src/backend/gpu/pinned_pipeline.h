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
/// In order: begin(); for each load, board() until there is no room(), and depart(); finish().
class PinnedPipeline {
 public:
  /// What each view takes beyond its bytes, at most.
  static constexpr std::int64_t kPadding = 64;

  PinnedPipeline(Accelerator& accelerator, std::int64_t buffer_bytes)
      : accelerator_(accelerator), buffer_bytes_(buffer_bytes) {}
  PinnedPipeline(const PinnedPipeline&) = delete;
  PinnedPipeline& operator=(const PinnedPipeline&) = delete;
  ~PinnedPipeline() { abandon(); }

  /// What boards from now on sees the results of all kernels so far.
  void begin();

  /// The bytes left in the load under way. If there is none, starts one of at least `least` bytes.
  std::int64_t room(std::int64_t least);

  /// A host view that stands for `on_device` while the load's work runs.
  TensorView add(const TensorView& on_device, Access access);

  /// Ends a load. Its `work` runs, after that of earlier loads, when a buffer is needed or at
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
  /// Oldest first: those that have been worked on, those that wait for it, and one that boards.
  std::deque<Batch> batches_;
  std::size_t worked_ = 0;
  bool filling_ = false;
  bool uploading_ = false;
};

}  // namespace shardwise::gpu
