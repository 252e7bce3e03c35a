#include "support/devices.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <stdexcept>

#include "support/simulated_gpu.h"

namespace shardwise::test {
namespace {

using gpu::Queue;

TestDevice chosen(TestDevice device) {
  gpu::replace_platform(device == TestDevice::kSimulated ? &simulated_platform() : nullptr);
  return device;
}

TestDevice from_environment() {
  const char* given = std::getenv("SHARDWISE_TEST_DEVICE");
  const std::string name = given == nullptr ? "cpu" : given;
  if (name == "cpu") return TestDevice::kCpu;
  if (name == "simulated") return TestDevice::kSimulated;
  if (name == "cuda") return TestDevice::kCuda;
  throw std::invalid_argument("SHARDWISE_TEST_DEVICE must be cpu, simulated or cuda");
}

TestDevice& current() {
  static TestDevice device = chosen(from_environment());
  return device;
}

std::unique_ptr<gpu::Accelerator> accelerator_of(const TensorView& view) {
  return gpu::platform().open(gpu::platform().device_of(view.data).value());
}

void upload(gpu::Accelerator& accelerator, void* to, void* pinned,
            std::span<const std::byte> bytes) {
  std::memcpy(pinned, bytes.data(), bytes.size());
  accelerator.follow(Queue::kUpload, Queue::kWork);
  accelerator.transfer(Queue::kUpload, to, pinned, std::ssize(bytes));
  accelerator.follow(Queue::kWork, Queue::kUpload);
}

/// Through one stream and one buffer, since making them takes CUDA far longer than a small copy.
void upload_with_cuda(const TensorView& view, std::span<const std::byte> bytes) {
  constexpr std::size_t kPiece = 1 << 20;
  static std::mutex mutex;
  static const auto accelerator = accelerator_of(view);
  static const std::shared_ptr<void> pinned = accelerator->allocate_pinned(kPiece);
  const std::lock_guard lock(mutex);
  for (std::size_t at = 0; at < bytes.size(); at += kPiece) {
    upload(*accelerator, static_cast<std::byte*>(view.data) + at, pinned.get(),
           bytes.subspan(at, std::min(kPiece, bytes.size() - at)));
    accelerator->mark(Queue::kUpload)->wait();
  }
}

}  // namespace

TestDevice test_device() { return current(); }

UsingDevice::UsingDevice(TestDevice device) : before_(current()) { current() = chosen(device); }
UsingDevice::~UsingDevice() { current() = chosen(before_); }

TensorView on_test_device(const TensorView& on_host, int gpu) {
  if (test_device() == TestDevice::kCpu) return on_host;
  const auto memory =
      gpu::platform().open(gpu)->allocate(std::max<std::int64_t>(on_host.bytes(), 1));
  TensorView copy{memory.get(), on_host.size, on_host.dtype, Device::kCuda, memory};
  overwrite(copy, std::span(static_cast<const std::byte*>(on_host.data), on_host.bytes()));
  return copy;
}

TensorView on_host(const TensorView& view) {
  if (view.device == Device::kCpu) return view;
  const auto memory = std::make_shared<std::vector<std::byte>>(view.bytes());
  if (view.size > 0) accelerator_of(view)->read(*memory, view.data);
  return {memory->data(), view.size, view.dtype, Device::kCpu, memory};
}

void overwrite(const TensorView& view, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  if (view.device == Device::kCpu) {
    std::memcpy(view.data, bytes.data(), bytes.size());
    return;
  }
  if (test_device() == TestDevice::kCuda) return upload_with_cuda(view, bytes);
  // In the simulation a wait here would hide one that the engine lacks.
  const auto accelerator = accelerator_of(view);
  upload(*accelerator, view.data, accelerator->allocate_pinned(view.bytes()).get(), bytes);
}

}  // namespace shardwise::test
