#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace shardwise {

/// `kByte` is for memory that is moved but never computed with, such as a model's integer buffers.
enum class DType : std::uint8_t { kFloat32, kBFloat16, kFloat16, kByte };

enum class Device : std::uint8_t { kCpu, kCuda };

constexpr std::int64_t item_size(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return 4;
    case DType::kBFloat16:
    case DType::kFloat16:
      return 2;
    case DType::kByte:
      break;
  }
  return 1;
}

/// A view is a run of contiguous elements.
struct TensorView {
  void* data = nullptr;
  std::int64_t size = 0;
  DType dtype = DType::kFloat32;
  Device device = Device::kCpu;
  /// Keeps `data` alive while the view is in use. Without one, that is the caller's job.
  std::shared_ptr<void> owner = {};

  static TensorView of(std::span<float> values) {
    return {.data = values.data(), .size = static_cast<std::int64_t>(values.size())};
  }

  [[nodiscard]] std::int64_t bytes() const { return size * item_size(dtype); }

  [[nodiscard]] TensorView slice(std::int64_t begin, std::int64_t count) const {
    return {static_cast<std::byte*>(data) + begin * item_size(dtype), count, dtype, device, owner};
  }
};

}  // namespace shardwise
