#include "support/simulated_gpu.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "shardwise/error.h"
#include "support/simulated_kernels.h"
#include "support/simulated_memory.h"

namespace shardwise::test {
namespace {

using gpu::Queue;

/// Pinned buffers have megabytes, of which most tests use the start. Touching all would take most
/// of their time.
constexpr std::int64_t kSpoiledBytes = 64 << 10;

class LazyQueue {
 public:
  void push(std::function<void()> work) { waiting_.push_back(std::move(work)); }

  [[nodiscard]] std::size_t end() const { return started_ + waiting_.size(); }

  void run_until(std::size_t end) {
    while (started_ < end) {
      const std::function<void()> work = std::move(waiting_.front());
      waiting_.pop_front();
      ++started_;
      work();
    }
  }

 private:
  std::deque<std::function<void()>> waiting_;
  std::size_t started_ = 0;
};

/// What all accelerators share, under one lock.
struct Machine {
  static constexpr std::int64_t kBytesPerDevice = SimulatedMemory::kBytes / 2;

  std::recursive_mutex mutex;
  std::shared_ptr<LazyQueue> work = std::make_shared<LazyQueue>();
  std::array<std::int64_t, 2> never_used = {0, kBytesPerDevice};
  /// Offsets, by device and size.
  std::map<std::pair<int, std::int64_t>, std::vector<std::int64_t>> freed;
  std::map<const std::byte*, std::pair<std::weak_ptr<void>, std::int64_t>> pinned;
  std::int64_t launches_before_failure = -1;
  SimulatedUse use;
};

Machine& machine() {
  static auto* const only = new Machine;  // Outlives every tensor.
  return *only;
}

class SimulatedMark final : public gpu::Mark {
 public:
  explicit SimulatedMark(std::shared_ptr<LazyQueue> queue)
      : queue_(std::move(queue)), end_(queue_->end()) {}

  void wait() override {
    const std::lock_guard lock(machine().mutex);
    queue_->run_until(end_);
  }

 private:
  std::shared_ptr<LazyQueue> queue_;
  std::size_t end_;
};

class SimulatedAccelerator final : public gpu::Accelerator {
 public:
  explicit SimulatedAccelerator(int device) : device_(device) {}

  [[nodiscard]] std::string describe() const override { return "a simulated GPU"; }

  std::shared_ptr<void> allocate(std::int64_t bytes) override {
    const std::lock_guard lock(machine().mutex);
    std::vector<std::int64_t>& freed = machine().freed[{device_, bytes}];
    if (freed.empty()) {
      std::int64_t& next = machine().never_used.at(device_);
      if (next + bytes > (device_ + 1) * Machine::kBytesPerDevice) {
        throw Error("the simulated GPU is out of memory");
      }
      freed.push_back(std::exchange(next, round_up(next + bytes + 1, 256)));
    }
    const std::int64_t offset = freed.back();
    freed.pop_back();
    reset_in_turn(offset, bytes, /*allocated=*/true);
    return {SimulatedMemory::instance().address(offset), [=, &list = freed](void* /*memory*/) {
              const std::lock_guard again(machine().mutex);
              reset_in_turn(offset, bytes, /*allocated=*/false);
              list.push_back(offset);
            }};
  }

  std::shared_ptr<void> allocate_pinned(std::int64_t bytes) override {
    const std::lock_guard lock(machine().mutex);
    const std::shared_ptr<void> memory(std::malloc(bytes), std::free);
    std::memset(memory.get(), 0xFF, std::min(bytes, kSpoiledBytes));
    machine().pinned[static_cast<std::byte*>(memory.get())] = {memory, bytes};
    machine().use.pinned_bytes += bytes;
    return {memory.get(), [memory, bytes](void* data) {
              const std::lock_guard again(machine().mutex);
              machine().pinned.erase(static_cast<std::byte*>(data));
              machine().use.pinned_bytes -= bytes;
            }};
  }

  void launch(const gpu::Launch& launch) override {
    const std::lock_guard lock(machine().mutex);
    if (machine().launches_before_failure-- == 0) throw Error("the simulated GPU has failed");
    ++machine().use.launches;
    submit(Queue::kWork, simulated_kernel(launch));
  }

  void transfer(Queue queue, void* to, const void* from, std::int64_t bytes) override {
    const std::lock_guard lock(machine().mutex);
    const bool up = queue == Queue::kUpload;
    (up ? machine().use.uploaded : machine().use.downloaded) += bytes;
    // CUDA puts off freeing pinned memory too.
    submit(queue, [=, kept = pinned_memory(up ? from : to, bytes)] {
      const SimulatedMemory& memory = SimulatedMemory::instance();
      std::memcpy(up ? memory.reach(to, bytes) : to, up ? from : memory.reach(from, bytes), bytes);
    });
  }

  void read(std::span<std::byte> to, const void* from) override {
    const std::lock_guard lock(machine().mutex);
    mark(Queue::kWork)->wait();
    std::memcpy(to.data(), SimulatedMemory::instance().reach(from, std::ssize(to)), to.size());
  }

  void follow(Queue later, Queue earlier) override {
    const std::lock_guard lock(machine().mutex);
    queue_of(later)->push([end = SimulatedMark(queue_of(earlier))]() mutable { end.wait(); });
  }

  std::unique_ptr<gpu::Mark> mark(Queue queue) override {
    const std::lock_guard lock(machine().mutex);
    return std::make_unique<SimulatedMark>(queue_of(queue));
  }

  // All work is in one queue, and so comes after every mark.
  void wait_for(gpu::Mark& /*mark*/) override {}

 private:
  static void reset_in_turn(std::int64_t offset, std::int64_t bytes, bool allocated) {
    machine().use.device_bytes += allocated ? bytes : -bytes;
    machine().work->push([=] { SimulatedMemory::instance().reset(offset, bytes, allocated); });
  }

  static std::shared_ptr<void> pinned_memory(const void* data, std::int64_t bytes) {
    const auto* first = static_cast<const std::byte*>(data);
    auto after = machine().pinned.upper_bound(first);
    if (after != machine().pinned.begin()) {
      const auto& [begin, allocation] = *--after;
      if (first + bytes <= begin + allocation.second) return allocation.first.lock();
    }
    SimulatedMemory::fault("a transfer touched host memory that is not pinned");
  }

  void submit(Queue queue, std::function<void()> work) {
    ++machine().use.outstanding;
    queue_of(queue)->push([work = std::move(work)] {
      work();
      --machine().use.outstanding;
    });
  }

  [[nodiscard]] const std::shared_ptr<LazyQueue>& queue_of(Queue queue) const {
    if (queue == Queue::kWork) return machine().work;
    return queue == Queue::kDownload ? download_ : upload_;
  }

  int device_;
  std::shared_ptr<LazyQueue> download_ = std::make_shared<LazyQueue>();
  std::shared_ptr<LazyQueue> upload_ = std::make_shared<LazyQueue>();
};

class SimulatedPlatform final : public gpu::Platform {
 public:
  [[nodiscard]] std::optional<int> device_of(const void* memory) const override {
    const std::int64_t offset = SimulatedMemory::instance().offset_of(memory);
    if (offset < 0 || offset >= SimulatedMemory::kBytes) return std::nullopt;
    return offset / Machine::kBytesPerDevice;
  }

  [[nodiscard]] int current_device() const override { return 0; }

  std::unique_ptr<gpu::Accelerator> open(int device) override {
    return std::make_unique<SimulatedAccelerator>(device);
  }
};

}  // namespace

gpu::Platform& simulated_platform() {
  static SimulatedPlatform platform;
  return platform;
}

void fail_simulated_launch_after(std::int64_t launches) {
  const std::lock_guard lock(machine().mutex);
  machine().launches_before_failure = launches;
}

SimulatedUse simulated_use() {
  const std::lock_guard lock(machine().mutex);
  return machine().use;
}

}  // namespace shardwise::test
