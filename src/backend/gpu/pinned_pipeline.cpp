#include "backend/gpu/pinned_pipeline.h"

#include <algorithm>
#include <utility>

namespace shardwise::gpu {

void Ferry::begin() {
  accelerator_.follow(Queue::kDownload, Queue::kWork);
  accelerator_.follow(Queue::kUpload, Queue::kWork);
}

std::int64_t Ferry::room(std::int64_t least) {
  if (!boarding_) {
    TensorView pinned;
    if (loads_.size() == kBuffers) {
      // One load ahead, so that the oldest is up by the time that its buffer is wanted.
      while (worked_ < 2) work_on_oldest();
      if (loads_.front().arrival) loads_.front().arrival->wait();
      pinned = std::move(loads_.front().pinned);
      loads_.pop_front();
      --worked_;
    }
    if (const std::int64_t bytes = std::max(least, buffer_bytes_); pinned.size < bytes) {
      const std::shared_ptr<void> memory = accelerator_.allocate_pinned(bytes);
      pinned = {memory.get(), bytes, DType::kByte, Device::kCpu, memory};
    }
    loads_.push_back({std::move(pinned)});
    boarding_ = true;
  }
  return loads_.back().pinned.size - loads_.back().used;
}

TensorView Ferry::board(const TensorView& on_device, Access access) {
  Load& load = loads_.back();
  TensorView on_host{load.pinned.slice(load.used, 0).data, on_device.size, on_device.dtype};
  load.used += round_up(on_device.bytes(), kPadding);
  load.passengers.push_back(on_device);
  if (access != Access::kOverwrite) {
    accelerator_.transfer(Queue::kDownload, on_host.data, on_device.data, on_device.bytes());
    load.downloads = true;
  }
  if (access != Access::kRead) load.returning.push_back({on_device, on_host});
  return on_host;
}

void Ferry::depart(std::function<void()> work) {
  Load& load = loads_.back();
  load.work = std::move(work);
  if (load.downloads) load.arrival = accelerator_.mark(Queue::kDownload);
  boarding_ = false;
}

void Ferry::work_on_oldest() {
  Load& load = loads_[worked_];
  if (load.arrival) std::exchange(load.arrival, nullptr)->wait();
  std::exchange(load.work, nullptr)();
  for (const auto& [to, from] : load.returning) {
    accelerator_.transfer(Queue::kUpload, to.data, from.data, to.bytes());
  }
  if (!load.returning.empty()) {
    load.arrival = accelerator_.mark(Queue::kUpload);
    uploading_ = true;
  }
  // The caller has what goes up until finish(), after which kernels wait for it.
  load.returning.clear();
  load.passengers.clear();
  ++worked_;
}

void Ferry::finish() {
  while (worked_ < loads_.size()) work_on_oldest();
  if (std::exchange(uploading_, false)) accelerator_.follow(Queue::kWork, Queue::kUpload);
}

void Ferry::abandon() noexcept {
  if (loads_.empty()) return;
  try {
    for (const Queue queue : {Queue::kDownload, Queue::kUpload}) accelerator_.mark(queue)->wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // A device that has failed moves no more bytes.
  }
  loads_.clear();
  worked_ = 0;
  boarding_ = uploading_ = false;
}

}  // namespace shardwise::gpu
