// What offload holds and moves, and what happens when a device or a disk fails.
#include <gmock/gmock.h>

#include "api/built_in.h"
#include "backend/cuda/cuda.h"
#include "engine/core.h"
#include "engine/state/sharded_state.h"
#include "engine/update/fused_updater.h"
#include "support/devices.h"
#include "support/scratch_files.h"
#include "support/scratch_folder.h"
#include "support/simulated_gpu.h"
#include "support/thrown.h"
#include "support/training.h"

namespace shardwise::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class SimulatedOffload : public testing::Test {
  UsingDevice device_{TestDevice::kSimulated};
};

TEST_F(SimulatedOffload, HoldsNoStateOnTheDeviceAndMovesSixteenBits) {
  constexpr std::int64_t kSize = 4096;
  const ToyModel model({{"w", kSize, DType::kBFloat16}});
  const TensorView gradient = model.gradient(0, 0);
  const SimulatedUse start = simulated_use();
  Engine engine("adamw", model.parameters(), {{}}, {.bucket_size = 128, .offload = Offload::kCpu});
  engine.add_gradient(0, gradient);
  engine.step();

  const SimulatedUse end = simulated_use();
  EXPECT_EQ(end.device_bytes, start.device_bytes);
  EXPECT_EQ(end.pinned_bytes - start.pinned_bytes, 32 << 20);
  EXPECT_EQ(end.downloaded - start.downloaded, 2 * kSize + 2 * kSize);  // Gradients and weights.
  EXPECT_EQ(end.uploaded - start.uploaded, 2 * kSize);
  EXPECT_EQ(end.launches, start.launches);
}

TEST_F(SimulatedOffload, TheHostWaitsNeitherForAGradientNorForTheLastWeights) {
  const ToyModel model({{"first", 128}, {"second", 128}});
  Engine engine("sgd", model.parameters(), {{}}, {.bucket_size = 128, .offload = Offload::kCpu});
  const TensorView gradient = model.gradient(1, 0);
  bits_of(gradient);
  const std::int64_t downloaded = simulated_use().downloaded;

  engine.add_gradient(1, gradient);
  EXPECT_EQ(simulated_use().downloaded, downloaded + gradient.bytes());
  EXPECT_GT(simulated_use().outstanding, 0);
  engine.finish_backward();
  EXPECT_EQ(simulated_use().outstanding, 0);
  engine.step();
  EXPECT_GT(simulated_use().outstanding, 0);
}

TEST_F(SimulatedOffload, WithOverlapTheCpuUpdatesABucketWhenItsWeightsAreNeeded) {
  const ToyTensors tensors = {{"first", 128}, {"second", 128}};
  const ToyModel plain(tensors);
  Engine at_once("sgd", plain.parameters(), {{}});
  plain.backward(at_once, 0);
  at_once.step();

  const ToyModel model(tensors);
  EngineCore engine(built_in_updater("sgd"), model.parameters(), {{}},
                    {.bucket_size = 128, .offload = Offload::kCpu, .overlap_step = true},
                    single_rank());
  for (const std::size_t tensor : {1, 0}) engine.grads().add(tensor, {model.gradient(tensor, 0)});
  const std::int64_t before = simulated_use().uploaded;
  engine.step(1);
  engine.grads().discard_all(/*keep_zeros=*/false);
  EXPECT_EQ(simulated_use().uploaded, before);
  engine.wait_for_weight(0);
  EXPECT_EQ(simulated_use().uploaded, before + model.weights()[0].bytes());
  engine.wait_for_weights();
  EXPECT_EQ(bits_of(model.weights()), bits_of(plain.weights()));
}

TEST_F(SimulatedOffload, ManyTensorsShareALaunch) {
  ToyTensors tensors;
  for (int i = 0; i < 100; ++i) tensors.push_back({std::to_string(i), 10});
  const ToyModel model(tensors);
  Engine engine("adamw", model.parameters(), {{}});
  model.backward(engine, 0);
  const std::int64_t launches = simulated_use().launches;
  engine.step();
  EXPECT_LE(simulated_use().launches - launches, 10);
}

TEST_F(SimulatedOffload, AModelOnTwoGpusIsRefused) {
  std::array<float, 1> value{};
  const auto on = [&](int gpu) { return on_test_device(TensorView::of(value), gpu); };
  EXPECT_THAT(thrown<InvalidInput>([&] {
                Engine("sgd", {{"here", {1}, on(1)}, {"there", {1}, on(0)}}, {{}});
              }),
              HasSubstr("'there' is on another device"));
}

TEST_F(SimulatedOffload, AFailedLaunchBlocksTheEngineUntilALoad) {
  const ToyModel model(awkward_tensors());
  Engine engine("adamw", model.parameters(), {{}, {}}, {.bucket_size = 256});
  const auto step = [&] {
    model.backward(engine, 0);
    engine.step();
    return bits_of(model.weights());
  };
  const ScratchFolder checkpoint;
  engine.save(checkpoint.path());
  const Bits expected = step();

  model.backward(engine, 1);
  fail_simulated_launch_after(4);  // Past the norm, and into the update.
  EXPECT_THAT(thrown<Error>([&] { engine.step(); }), HasSubstr("GPU has failed"));
  ASSERT_NE(bits_of(model.weights()), expected) << "the step was to be half done";
  EXPECT_THAT(thrown<Error>(step), AllOf(HasSubstr("loads a checkpoint"), HasSubstr("has failed")));
  engine.load(checkpoint.path());
  EXPECT_EQ(step(), expected);
}

TEST(DiskOffload, StateLostOnOneRankStopsAllUntilALoad) {
  for (const char* rule : {"lamb", "onebitadam"}) {
    const std::array<ScratchFolder, 3> scratch;
    const ScratchFolder checkpoint;
    for_each_rank(3, [&](const Ranks& ranks) {
      const ToyModel model(awkward_tensors({DType::kBFloat16}));
      const std::filesystem::path& folder = scratch.at(ranks->rank()).path();
      Engine engine(rule, model.parameters(), {{}, {}},
                    {.bucket_size = 384, .offload = Offload::kDisk, .offload_dir = folder}, ranks);
      const auto step = [&] {
        model.backward(engine, ranks->rank());
        engine.step();
        return bits_of(engine.full_parameters());
      };
      step();
      engine.save(checkpoint.path());
      const Bits expected = step();

      if (ranks->rank() == 1) cut_scratch_files(folder);
      EXPECT_THAT(thrown<Error>(step), AllOf(HasSubstr("on rank 1"), HasSubstr("reading")));
      EXPECT_THAT(thrown<Error>(step), HasSubstr("until it loads a checkpoint"));
      EXPECT_THAT(thrown<Error>([&] { engine.save(checkpoint.path()); }), HasSubstr("halfway"));
      engine.load(checkpoint.path());
      EXPECT_EQ(step(), expected);
    });
  }
}

TEST(DiskOffload, AWriteThatFailsFailsItsOwnStep) {
  const ScratchFolder scratch;
  const ToyModel model({{"w", 10}});
  Engine engine("adamw", model.parameters(), {{}},
                {.offload = Offload::kDisk, .offload_dir = scratch.path()});
  refuse_writes_to_scratch_files(scratch.path());
  model.backward(engine, 0);
  EXPECT_THAT(thrown<Error>([&] { engine.step(); }), HasSubstr("writing the optimizer's state"));
}

TEST(DiskOffload, ClaimsSpaceAtTheStartForStateThatComesLater) {
  const std::array<ScratchFolder, 2> scratch;
  for_each_rank(2, [&](const Ranks& ranks) {
    const ToyModel model({{"w", 1 << 14}});
    const std::filesystem::path& folder = scratch.at(ranks->rank()).path();
    Engine engine("onebitlamb", model.parameters(), {{{"freeze_step", 2}}},
                  {.stage = 0, .offload = Offload::kDisk, .offload_dir = folder}, ranks);
    const auto claimed = std::filesystem::file_size(scratch_files_in(folder).at(0));
    EXPECT_GT(claimed, engine.memory().state);
    for (int step = 0; step < 4; ++step) {
      model.backward(engine, step);
      engine.step();
    }
    EXPECT_EQ(claimed, engine.memory().state);
  });
}

TEST(DiskOffload, APassThatTouchesNoWeightReadsNone) {
  const ScratchFolder scratch;
  const ToyModel model({{"w", 1000}});
  EngineCore engine(fused_updater("sgd"), model.parameters(), {{}},
                    {.stage = 3, .offload = Offload::kDisk, .offload_dir = scratch.path()},
                    single_rank(), Partition{{{"the root", {}, {0}}}, 1, {}});
  ShardedState state(engine.context(), {});
  state.require_all(0, {});
  const auto elements_in_pass = [&](const StateUse& use) {
    std::int64_t elements = 0;
    state.for_each_bucket(use, [&](std::size_t bucket) {
      for (const UpdateSpan& span : state.spans(bucket, state.open(bucket, use), nullptr, {true})) {
        elements += size_of(span);
      }
    });
    return elements;
  };
  cut_scratch_files(scratch.path());
  EXPECT_EQ(elements_in_pass({}), 1000);
  EXPECT_EQ(state.failure(), "");
  EXPECT_EQ(elements_in_pass({.touches_weight = true}), 0);
  EXPECT_THAT(state.failure(), HasSubstr("reading the weights"));
}

TEST(CudaTensors, AreRefusedByNameWhereCudaCannotRun) {
  if (!cuda::support().devices.empty()) GTEST_SKIP() << "there is a GPU";
  const UsingDevice device(TestDevice::kCuda);
  float value = 0;
  const TensorView claimed{&value, 1, DType::kFloat32, Device::kCuda};
  EXPECT_THAT(thrown<InvalidInput>([&] {
                Engine("sgd", {{"w", {1}, claimed}}, {{}});
              }),
              HasSubstr(cuda::support().built ? "CUDA: " : "no CUDA back end"));
}

}  // namespace
}  // namespace shardwise::test
