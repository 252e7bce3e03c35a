#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "backend/gpu/accelerator.h"
#include "schedule/trace.h"

namespace shardwise::schedule {

/// This stands for Device::kCuda while it lives, and only records. Its addresses have no memory
/// behind them, so a model of any size fits, and whatever is read from it is zero.
class RecordingGpu final : public gpu::Platform {
 public:
  explicit RecordingGpu(Trace& trace) : trace_(trace) { gpu::replace_platform(this); }
  RecordingGpu(const RecordingGpu&) = delete;
  RecordingGpu& operator=(const RecordingGpu&) = delete;
  ~RecordingGpu() override { gpu::replace_platform(nullptr); }

  [[nodiscard]] std::optional<int> device_of(const void* memory) const override;
  [[nodiscard]] int current_device() const override { return 0; }
  std::unique_ptr<gpu::Accelerator> open(int device) override;

  /// The view must not outlive this object.
  TensorView allocate(DType dtype, std::int64_t size);

  [[nodiscard]] std::int64_t peak_bytes() const { return peak_bytes_; }
  void reset_peak() { peak_bytes_ = bytes_; }

 private:
  /// No process has memory up here, so a stray access by the host crashes.
  static constexpr std::uintptr_t kFirstAddress = std::uintptr_t{1} << 60;

  Trace& trace_;
  std::uintptr_t next_address_ = kFirstAddress;
  std::int64_t bytes_ = 0;
  std::int64_t peak_bytes_ = 0;
};

}  // namespace shardwise::schedule
