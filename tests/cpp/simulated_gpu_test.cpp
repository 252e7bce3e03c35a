// The simulation is worth something only if it is as strict as it says.
#include "support/simulated_gpu.h"

#include <gmock/gmock.h>

#include <cmath>

#include "backend/gpu/gpu_backend.h"
#include "support/devices.h"
#include "support/numbers.h"

namespace shardwise::test {
namespace {

using gpu::Queue;

class SimulatedGpu : public testing::Test {
 protected:
  UsingDevice device_{TestDevice::kSimulated};
  std::unique_ptr<gpu::Accelerator> accelerator_ = gpu::platform().open(0);
  std::unique_ptr<Backend> kernels_ = gpu::make_kernel_backend(*accelerator_);
  TensorView ones_ = make_tensor(Values(4, 1), DType::kFloat32);
};

using SimulatedGpuDeathTest = SimulatedGpu;

TEST_F(SimulatedGpuDeathTest, TheHostCannotTouchItsMemory) {
  EXPECT_DEATH(*static_cast<volatile float*>(ones_.data) = 2, "");
}

TEST_F(SimulatedGpuDeathTest, AKernelCannotLeaveItsMemory) {
  const auto scale = [&](const TensorView& view) {
    kernels_->scale({&view, 1}, 2);
    accelerator_->mark(Queue::kWork)->wait();
  };
  std::array<float, 4> on_host{};
  EXPECT_DEATH(scale(TensorView::of(on_host)), "host memory");
  EXPECT_DEATH(scale(ones_.slice(1, 4)), "free memory");
  void* freed = make_tensor(Values(4), DType::kFloat32).data;
  EXPECT_DEATH(scale({freed, 4}), "free memory");
}

TEST_F(SimulatedGpu, NothingRunsUntilItIsWaitedFor) {
  const std::shared_ptr<void> pinned = accelerator_->allocate_pinned(4);
  const auto arrived = [&] { return *static_cast<float*>(pinned.get()); };
  const auto download = [&] {
    accelerator_->transfer(Queue::kDownload, pinned.get(), ones_.data, 4);
    return accelerator_->mark(Queue::kDownload);
  };
  accelerator_->mark(Queue::kWork)->wait();
  kernels_->scale({&ones_, 1}, 2);
  const auto too_early = download();
  EXPECT_TRUE(std::isnan(arrived()));
  too_early->wait();
  EXPECT_EQ(arrived(), 1);

  accelerator_->follow(Queue::kDownload, Queue::kWork);
  download()->wait();
  EXPECT_EQ(arrived(), 2);
}

}  // namespace
}  // namespace shardwise::test
