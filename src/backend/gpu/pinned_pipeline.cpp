#include "backend/gpu/pinned_pipeline.h"

#include <algorithm>
#include <utility>

namespace shardwise::gpu {

void PinnedPipeline::begin() {
  accelerator_.follow(Queue::kDownload, Queue::kWork);
  accelerator_.follow(Queue::kUpload, Queue::kWork);
}

std::int64_t PinnedPipeline::room(std::int64_t least) {
  if (!filling_) {
    TensorView pinned;
    if (batches_.size() == kBuffers) {
      // Work runs one batch ahead, so that the oldest is uploaded before its buffer is needed.
      while (worked_ < 2) work_on_oldest();
      if (batches_.front().arrival) batches_.front().arrival->wait();
      pinned = std::move(batches_.front().pinned);
      batches_.pop_front();
      --worked_;
    }
    if (const std::int64_t bytes = std::max(least, buffer_bytes_); pinned.size < bytes) {
      const std::shared_ptr<void> memory = accelerator_.allocate_pinned(bytes);
      pinned = {memory.get(), bytes, DType::kByte, Device::kCpu, memory};
    }
    batches_.push_back({std::move(pinned)});
    filling_ = true;
  }
  return batches_.back().pinned.size - batches_.back().used;
}

TensorView PinnedPipeline::add(const TensorView& on_device, Access access) {
  Batch& batch = batches_.back();
  TensorView on_host{batch.pinned.slice(batch.used, 0).data, on_device.size, on_device.dtype};
  batch.used += round_up(on_device.bytes(), kPadding);
  batch.sources.push_back(on_device);
  if (access != Access::kOverwrite) {
    accelerator_.transfer(Queue::kDownload, on_host.data, on_device.data, on_device.bytes());
    batch.downloads = true;
  }
  if (access != Access::kRead) batch.uploads.push_back({on_device, on_host});
  return on_host;
}

void PinnedPipeline::submit(std::function<void()> work) {
  Batch& batch = batches_.back();
  batch.work = std::move(work);
  if (batch.downloads) batch.arrival = accelerator_.mark(Queue::kDownload);
  filling_ = false;
}

void PinnedPipeline::work_on_oldest() {
  Batch& batch = batches_[worked_];
  if (batch.arrival) std::exchange(batch.arrival, nullptr)->wait();
  std::exchange(batch.work, nullptr)();
  for (const auto& [to, from] : batch.uploads) {
    accelerator_.transfer(Queue::kUpload, to.data, from.data, to.bytes());
  }
  if (!batch.uploads.empty()) {
    batch.arrival = accelerator_.mark(Queue::kUpload);
    uploading_ = true;
  }
  // The caller keeps the uploads' targets alive until finish(), after which kernels wait for them.
  batch.uploads.clear();
  batch.sources.clear();
  ++worked_;
}

void PinnedPipeline::finish() {
  while (worked_ < batches_.size()) work_on_oldest();
  if (std::exchange(uploading_, false)) accelerator_.follow(Queue::kWork, Queue::kUpload);
}

void PinnedPipeline::abandon() noexcept {
  if (batches_.empty()) return;
  try {
    for (const Queue queue : {Queue::kDownload, Queue::kUpload}) accelerator_.mark(queue)->wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // A device that has failed moves no more bytes.
  }
  batches_.clear();
  worked_ = 0;
  filling_ = uploading_ = false;
}

}  // namespace shardwise::gpu
