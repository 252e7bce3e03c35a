#include <gmock/gmock.h>

#include <limits>

#include "support/thrown.h"
#include "support/training.h"
#include "util/text.h"

namespace shardwise::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Two LAMB steps. With a `poison`, a step in between has it in one element on the last rank.
Bits train_past(std::optional<double> poison, DType dtype, Options options, const Ranks& ranks) {
  const ToyModel model(awkward_tensors({dtype}));
  options.clip_norm = 1;
  AnyStageEngine engine("lamb", model, {{{"lr", 0.1}}, {}}, options, ranks);
  engine.backward(ranks->rank());
  engine.step();

  if (poison) {
    const Bits before = bits_of(model.weights());
    const TensorView gradient = model.gradient(0, 100);
    if (ranks->rank() == ranks->size() - 1) set_element(gradient, 5, *poison);
    engine.add_gradient(0, gradient);
    engine.finish_backward();
    engine.backward(101);
    const StepReport report = engine.step(2);
    EXPECT_TRUE(report.skipped);
    EXPECT_EQ(report.skipped_in_a_row, 1);
    EXPECT_EQ(bits_of(model.weights()), before);
  }

  engine.backward(10 + ranks->rank());
  const StepReport report = engine.step();
  EXPECT_FALSE(report.skipped);
  EXPECT_EQ(report.skipped_in_a_row, 0);
  return bits_of(engine.full_parameters());
}

TEST(Overflow, OnOneRankMakesAllSkipAndLeavesNoTrace) {
  Random random{1};
  for (const Placement& placement : all_placements()) {
    for (const DType dtype : kFloatingTypes) {
      const auto run = [&](std::optional<double> poison) {
        return run_on_ranks(placement.ranks, [&](const Ranks& ranks) {
          return train_past(poison, dtype, placement.options, ranks);
        });
      };
      const double poison = random.pick({kInfinity, -kInfinity, std::nan("")});
      ASSERT_EQ(run(poison), run({}))
          << poison << ", " << dtype_name(dtype) << ", " << placement.text();
    }
  }
}

/// One fp16 weight, whose steps are clean or overflow at will.
class Scaled {
 public:
  explicit Scaled(const Options& options)
      : engine_("sgd", model_.parameters(), {{{"lr", 1}}}, options) {}

  /// The unscaled gradient of a clean step is 1/8.
  const StepReport& step(bool clean) {
    const double gradient = clean ? engine_.loss_scale() / 8 : kInfinity;
    engine_.add_gradient(0, make_tensor(Values{gradient}, DType::kFloat16));
    return engine_.step();
  }

  /// The scale after each step: '.' is a clean one, and 'x' overflows.
  Values scales_after(std::string_view steps) {
    Values scales;
    for (const char kind : steps) {
      step(kind == '.');
      scales.push_back(engine_.loss_scale());
    }
    return scales;
  }

  [[nodiscard]] double weight() const { return values_of(model_.weights()[0])[0]; }

 private:
  ToyModel model_{{{.name = "w", .size = 1, .dtype = DType::kFloat16, .magnitude = 0}}};
  Engine engine_;
};

TEST(LossScale, IsOnByDefaultOnlyWhereFp16MayBeTrained) {
  const auto scale_of = [](DType dtype, bool trainable) {
    const ToyModel model(
        {{"a", 1}, {.name = "b", .size = 1, .dtype = dtype, .trainable = trainable}});
    return Engine("sgd", model.parameters(), {{}}).loss_scale();
  };
  EXPECT_EQ(scale_of(DType::kFloat16, true), 65536);
  EXPECT_EQ(scale_of(DType::kFloat16, false), 65536);  // It may be unfrozen later.
  EXPECT_EQ(scale_of(DType::kBFloat16, true), 1);
}

TEST(LossScale, DoublesAfterEachWindowAndNeverShowsInTheUpdate) {
  Scaled run({.loss_scale = LossScale{.initial = 8, .window = 2}});
  EXPECT_THAT(run.scales_after("......."), ElementsAre(8, 8, 16, 16, 32, 32, 64));
  EXPECT_EQ(run.weight(), -7.0 / 8);
}

TEST(LossScale, HalvesOnceTheHysteresisIsSpent) {
  Scaled run({.loss_scale = LossScale{.initial = 64, .window = 2, .hysteresis = 2}});
  EXPECT_THAT(run.scales_after("x.xx"), ElementsAre(64, 64, 32, 16));
  // An overflow restarts the window, and a doubling restores the credit.
  EXPECT_THAT(run.scales_after("...xx"), ElementsAre(16, 16, 32, 32, 16));
  EXPECT_EQ(run.weight(), -4.0 / 8);
}

TEST(LossScale, FailsAtItsMinimum) {
  Scaled run({.loss_scale = LossScale{.initial = 8, .hysteresis = 1, .minimum = 3}});
  EXPECT_THAT(run.scales_after("xx"), ElementsAre(4, 3));
  EXPECT_THAT(thrown<NonFiniteError>([&] { run.step(false); }), HasSubstr("minimum of 3"));
}

TEST(LossScale, StaysIfFixed) {
  Scaled run({.loss_scale = LossScale{.initial = 128, .dynamic = false, .window = 1}});
  EXPECT_THAT(run.scales_after("...xxx."), testing::Each(128));
  EXPECT_EQ(run.weight(), -4.0 / 8);
}

TEST(Overflow, StepAfterStepIsCountedThenWarnedOfThenAnError) {
  Scaled run({.loss_scale = LossScale{.dynamic = false}, .max_skipped_steps = 5});
  std::string warnings;
  for (int count = 1; count < 5; ++count) {
    const StepReport& report = run.step(false);
    EXPECT_EQ(report.skipped_in_a_row, count);
    warnings += report.warning;
  }
  EXPECT_THAT(warnings, HasSubstr("At 5"));
  EXPECT_THAT(thrown<NonFiniteError>([&] { run.step(false); }), HasSubstr("max_skipped_steps"));
  EXPECT_EQ(run.weight(), 0);
}

}  // namespace
}  // namespace shardwise::test
