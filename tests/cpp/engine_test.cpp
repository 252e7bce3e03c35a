// Single scenarios whose right result is known without a reference.
#include <gmock/gmock.h>

#include "support/devices.h"
#include "support/training.h"

namespace shardwise::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

/// Each test runs at every stage.
class AtStage : public testing::TestWithParam<int> {
 protected:
  static Options options() { return {.stage = GetParam()}; }
};

TEST_P(AtStage, NormsOfThreeAndFourAreClippedAsFive) {
  for_each_rank(2, [](const Ranks& ranks) {
    const ToyModel model({{.name = "w", .size = 256, .magnitude = 0}});
    Engine engine("sgd", model.parameters(), {{{"lr", 1}}}, {.stage = GetParam(), .clip_norm = 1},
                  ranks);
    Values gradient(256);
    gradient.front() = 3;
    gradient.back() = 4;
    engine.add_gradient(0, make_tensor(gradient, DType::kFloat32));
    const StepReport report = engine.step();
    EXPECT_EQ(report.grad_norm, 5);
    EXPECT_NEAR(report.clip_factor, 0.2, 1e-6);
    const Values weight = values_of(model.weights()[0]);
    EXPECT_NEAR(weight.front(), -0.6, 1e-6);
    EXPECT_NEAR(weight.back(), -0.8, 1e-6);
  });
}

TEST_P(AtStage, EveryTensorStartsFromRankZero) {
  const ToyTensors tensors = {{"trained", 300, DType::kBFloat16},
                              {.name = "frozen", .size = 5, .trainable = false},
                              {.name = "buffer", .size = 3, .group = Parameter::kNoGroup}};
  for_each_rank(3, [&](const Ranks& ranks) {
    const ToyModel model(tensors, ranks->rank());
    std::int64_t counter = 7 + ranks->rank();
    std::vector<Parameter> parameters = model.parameters();
    const TensorView bytes = on_test_device({&counter, sizeof(counter), DType::kByte});
    parameters.push_back({"counter", {}, bytes, Parameter::kNoGroup});
    const Engine engine("sgd", parameters, {{}}, options(), ranks);
    EXPECT_EQ(bits_of(model.weights()), bits_of(ToyModel(tensors, 0).weights()));
    EXPECT_EQ(*static_cast<std::int64_t*>(on_host(bytes).data), 7);
  });
}

TEST_P(AtStage, ATensorWithoutAGradientDoesNotDecay) {
  for_each_rank(3, [](const Ranks& ranks) {
    const ToyModel model({{"used", 200}, {"unused", 200}});
    Engine engine("adamw", model.parameters(), {{{"weight_decay", 0.5}}}, options(), ranks);
    model.backward(engine, 0);
    engine.step();
    const std::vector<Values> before = values_of(model.weights());
    if (ranks->rank() == 2) engine.add_gradient(0, model.gradient(0, 1));
    engine.step();
    EXPECT_THAT(values_of(model.weights()), ElementsAre(testing::Ne(before[0]), before[1]));
  });
}

TEST_P(AtStage, WeightsThatTheCallerLoadsOutliveTheirMasters) {
  const ToyTensors tensors = awkward_tensors({DType::kBFloat16, DType::kFloat16});
  for_each_rank(3, [&](const Ranks& ranks) {
    const ToyModel model(tensors);
    Engine engine("adamw", model.parameters(), {{}, {}}, options(), ranks);
    model.backward(engine, 0);
    engine.step();

    const std::vector<Values> loaded = values_of(ToyModel(tensors, 5).weights());
    for (std::size_t tensor = 0; tensor < model.size(); ++tensor) {
      const TensorView& weight = model.parameters()[tensor].weight;
      for (std::int64_t i = 0; i < weight.size; ++i) set_element(weight, i, loaded[tensor][i]);
    }
    engine.set(0, "lr", 0);
    engine.set(1, "lr", 0);
    model.backward(engine, 1);
    engine.step();
    EXPECT_EQ(values_of(model.weights()), loaded);
  });
}

TEST_P(AtStage, UpdatesTooSmallForBf16AddUpInTheMaster) {
  for_each_rank(2, [](const Ranks& ranks) {
    const TensorView weight = make_tensor(Values{1}, DType::kBFloat16);
    Engine engine("sgd", {{"w", {1}, weight}}, {{{"lr", 0x1p-12}}}, options(), ranks);
    for (int step = 0; step < 64; ++step) {
      engine.add_gradient(0, make_tensor(Values{1}, DType::kBFloat16));
      engine.step();
    }
    EXPECT_THAT(values_of(weight), ElementsAre(1 - 0x1p-6));
  });
}

TEST_P(AtStage, StateIsShardedAndCostsNothingWhileFrozen) {
  constexpr std::int64_t kSize = 4096;
  for_each_rank(4, [](const Ranks& ranks) {
    const ToyModel model({{"trained", kSize, DType::kBFloat16},
                          {.name = "frozen", .size = kSize, .trainable = false}});
    Engine engine("adamw", model.parameters(), {{}}, options(), ranks);
    const std::int64_t share = GetParam() == 0 ? kSize : kSize / 4;
    model.backward(engine, 0);
    engine.step();
    EXPECT_EQ(engine.memory().weights, (2 + 4) * kSize);
    EXPECT_EQ(engine.memory().state, 12 * share);  // A master and two moments.
    EXPECT_EQ(engine.memory().gradients, 4 * share);

    engine.add_gradient(1, model.gradient(1, 0));
    engine.step();
    EXPECT_EQ(engine.memory().state, (12 + 8) * share);
  });
}

INSTANTIATE_TEST_SUITE_P(Engine, AtStage, testing::Values(0, 1, 2));

TEST(Engine, DescribesItsPlan) {
  const UsingDevice device(TestDevice::kCpu);
  for_each_rank(4, [](const Ranks& ranks) {
    const ToyModel model({{"w", 1000, DType::kBFloat16}});
    const Engine engine("adamw", model.parameters(), {{}},
                        {.stage = 1, .shard_group_size = 2, .threads = 3}, ranks);
    for (const char* fact : {"AdamW", "decoupled", "3 threads", "stage 1", "4 ranks",
                             "2 shard groups of 2", "ordered", "bf16"}) {
      EXPECT_THAT(engine.describe(), HasSubstr(fact));
    }
  });
}

TEST(Engine, ReleasedOptionsKeepTheirOrder) {
  const Options options{1,  0.5, std::nullopt, Reduction::kNative, 2, 4096, 3, 7, Offload::kDisk,
                        "/"};
  EXPECT_EQ(options.bucket_size, 4096);
  EXPECT_EQ(options.threads, 3);
  EXPECT_EQ(options.max_skipped_steps, 7);
  EXPECT_EQ(options.offload_dir, "/");
}

TEST(Engine, CanBeMovedInTheMiddleOfAStep) {
  std::array weight = {1.0F};
  std::array gradient = {0.5F};
  Engine first("sgd", {{"w", {1}, TensorView::of(weight)}}, {{{"lr", 1}}});
  first.add_gradient(0, TensorView::of(gradient));
  Engine second = std::move(first);
  second.step();
  EXPECT_EQ(weight[0], 0.5F);
}

}  // namespace
}  // namespace shardwise::test
