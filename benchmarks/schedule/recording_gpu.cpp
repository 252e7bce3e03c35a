#include "schedule/recording_gpu.h"

#include <algorithm>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shardwise::schedule {
namespace {

constexpr std::int64_t kFloat = item_size(DType::kFloat32);

std::int64_t width(const gpu::Array& array) {
  return array.data == nullptr ? 0 : item_size(array.dtype);
}

// These return the bytes that a job reads and writes for each of its elements.
std::int64_t traffic(const gpu::MoveJob& job) { return job.from == nullptr ? kFloat : 2 * kFloat; }
std::int64_t traffic(const gpu::ConvertJob& job) { return width(job.to) + width(job.from); }
std::int64_t traffic(const gpu::SquaresJob& job) { return width(job.values); }

std::int64_t traffic(const gpu::SumJob& job) {
  std::int64_t bytes = (job.restart ? 1 : 2) * width(job.total);
  for (const gpu::Array& term : job.terms) bytes += width(term);
  return bytes;
}

std::int64_t traffic(const gpu::RuleJob& job, Phase phase) {
  std::int64_t updated = width(job.weight) + (job.master == nullptr ? 0 : kFloat);
  for (const float* state : job.state) updated += state == nullptr ? 0 : kFloat;
  return width(job.gradient) + (phase == Phase::kApply ? 2 : 1) * updated;
}

/// The other jobs play little or no part in a step, and count as updating one fp32 array.
template <class Job>
std::int64_t traffic(const Job& /*job*/) {
  return 2 * kFloat;
}

template <class Job>
std::int64_t bytes_of(const gpu::Batch<Job>& batch, const auto&... phase) {
  std::int64_t bytes = 0;
  for (const Job& job : std::span(batch.jobs).first(batch.count)) {
    bytes += job.extent.size * traffic(job, phase...);
  }
  return bytes;
}

std::int64_t bytes_of(const gpu::RuleBatch& rules) { return bytes_of(rules.batch, rules.phase); }

struct RecordedMark final : gpu::Mark {
  RecordedMark(Trace& into, Stream stream) : trace(into), id(into.add(schedule::Mark{stream})) {}
  void wait() override { trace.add(HostWait{id}); }

  Trace& trace;
  EventId id;
};

class RecordingAccelerator final : public gpu::Accelerator {
 public:
  RecordingAccelerator(RecordingGpu& gpu, Trace& trace) : gpu_(gpu), trace_(trace) {}

  [[nodiscard]] std::string describe() const override { return "a GPU that only records"; }

  std::shared_ptr<void> allocate(std::int64_t bytes) override {
    return gpu_.allocate(DType::kByte, bytes).owner;
  }

  std::shared_ptr<void> allocate_pinned(std::int64_t bytes) override {
    const auto memory = std::make_shared<std::vector<std::byte>>(bytes);
    return {memory, memory->data()};
  }

  void launch(const gpu::Launch& launch) override {
    const std::int64_t bytes = std::visit([](const auto& any) { return bytes_of(any); }, launch);
    trace_.add(Kernel{stream_of(gpu::Queue::kWork), bytes});
  }

  void transfer(gpu::Queue queue, void* to, const void* /*from*/, std::int64_t bytes) override {
    if (queue != gpu::Queue::kUpload) std::fill_n(static_cast<std::byte*>(to), bytes, std::byte{});
    trace_.add(Kernel{stream_of(queue), bytes});
  }

  void read(std::span<std::byte> to, const void* /*from*/) override {
    std::ranges::fill(to, std::byte{});
    mark(gpu::Queue::kWork)->wait();
  }

  void follow(gpu::Queue later, gpu::Queue earlier) override {
    trace_.wait_stream(stream_of(later), stream_of(earlier));
  }

  std::unique_ptr<gpu::Mark> mark(gpu::Queue queue) override {
    return std::make_unique<RecordedMark>(trace_, stream_of(queue));
  }

  void wait_for(gpu::Mark& mark) override {
    trace_.add(StreamWait{trace_.current_stream, dynamic_cast<RecordedMark&>(mark).id});
  }

 private:
  /// As in the CUDA back end, kWork stays one sequence when the caller moves to another stream.
  Stream stream_of(gpu::Queue queue) {
    if (queue == gpu::Queue::kDownload) return Stream::kDownload;
    if (queue == gpu::Queue::kUpload) return Stream::kUpload;
    const Stream before = std::exchange(work_, trace_.current_stream);
    if (before != work_) trace_.wait_stream(work_, before);
    return work_;
  }

  RecordingGpu& gpu_;
  Trace& trace_;
  Stream work_ = Stream::kCompute;
};

}  // namespace

std::optional<int> RecordingGpu::device_of(const void* memory) const {
  if (reinterpret_cast<std::uintptr_t>(memory) < kFirstAddress) return std::nullopt;
  return 0;
}

std::unique_ptr<gpu::Accelerator> RecordingGpu::open(int /*device*/) {
  return std::make_unique<RecordingAccelerator>(*this, trace_);
}

TensorView RecordingGpu::allocate(DType dtype, std::int64_t size) {
  constexpr std::int64_t kAlignment = 512;
  const std::int64_t bytes = size * item_size(dtype);
  void* address = reinterpret_cast<void*>(next_address_);  // NOLINT(performance-no-int-to-ptr)
  next_address_ += (bytes / kAlignment + 1) * kAlignment;
  bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, bytes_);
  const auto free = [this, bytes](void* /*address*/) { bytes_ -= bytes; };
  return {address, size, dtype, Device::kCuda, std::shared_ptr<void>(address, free)};
}

}  // namespace shardwise::schedule
