// state_bits and master_bits: right on average, and the same however a run is sharded or resumed.
#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "support/gpu_test.h"
#include "support/scratch_folder.h"
#include "support/simd_targets.h"
#include "support/thrown.h"
#include "support/training.h"
#include "util/text.h"

namespace shardwise::test {
namespace {

using testing::HasSubstr;

struct Setting {
  int master = 32;
  int state = 32;

  [[nodiscard]] Options in(Options options = {.threads = 1}) const {
    options.master_bits = master;
    options.state_bits = state;
    return options;
  }
  [[nodiscard]] std::string text() const { return concat(master, " and ", state, " bits"); }
};

constexpr auto kSettings = std::to_array<Setting>(
    {{24, 8}, {16, 8}, {32, 8}, {24, 16}, {16, 16}, {32, 16}, {24, 32}, {16, 32}});

/// One of them spans several tiles of a kernel.
ToyTensors tensors() {
  ToyTensors all = awkward_tensors({DType::kBFloat16, DType::kBFloat16, DType::kFloat32});
  all.push_back({"long", 2500, DType::kBFloat16});
  return all;
}

Bits train_alone(const Training& training, Setting setting) {
  return bits_of(train(training, setting.in(), single_rank()).masters);
}

class CompactRules : public testing::TestWithParam<RuleCase> {};

TEST_P(CompactRules, GiveTheSameBitsAtEveryStageAndOffload) {
  const Training training{GetParam(), tensors(), 1};
  const ScratchFolder scratch;
  Random random{std::hash<std::string>()(GetParam().name)};
  for (const Setting setting : kSettings) {
    const Bits expected = train_alone(training, setting);
    for (int draw = 0; draw < 2; ++draw) {
      const Offload offload = random.pick({Offload::kNone, Offload::kCpu, Offload::kDisk});
      const Placement placement{
          random.pick({1, 2, 3}),
          setting.in({.stage = random.pick({0, 1, 2, 3}),
                      .bucket_size = random.pick<std::int64_t>({1000, 1 << 22}),
                      .threads = 1,
                      .offload = offload,
                      .offload_dir = offload == Offload::kDisk ? scratch.path() : "",
                      .overlap_step = random.one_in(2)})};
      SCOPED_TRACE(setting.text() + ", " + placement.text());
      for (const Outcome& outcome : train(training, placement)) {
        ASSERT_EQ(bits_of(outcome.masters), expected);
      }
    }
  }
}

TEST_P(CompactRules, StayNearThePlainRule) {
  const Training training{GetParam(), tensors()};
  const std::vector<Values> start = values_of(ToyModel(training.tensors).weights());
  const std::vector<Values> expected = train_reference(training).reference.weights();
  const auto error = [&](Setting setting) {
    const Outcome outcome = train(training, setting.in(), single_rank());
    return relative_error(values_of(outcome.masters), expected, start);
  };
  // A rounding that tips Lion's sign costs a whole step.
  const double tipped = GetParam().rule.ends_with("lion") ? 6 : 1;
  EXPECT_LT(error({24, 32}), 2e-3);
  EXPECT_LT(error({32, 16}), 5e-3 * tipped * tipped);
  EXPECT_LT(error({32, 8}), 3e-2 * tipped);
}

INSTANTIATE_TEST_SUITE_P(Rules, CompactRules, testing::ValuesIn(plain_rule_cases()),
                         [](const auto& rule) { return rule.param.name; });

TEST(CompactBits, AreTheSameAcrossInstructionSets) {
  const Training training{{"lamb", "lamb", {{"lr", 0.1}}}, tensors()};
  for (const Setting setting : kSettings) {
    const Bits expected = train_alone(training, setting);
    for_each_simd_target([&](const std::string& target) {
      EXPECT_EQ(train_alone(training, setting), expected) << setting.text() << " on " << target;
    });
  }
}

class CompactOnGpu : public GpuTest {};

TEST_P(CompactOnGpu, GivesTheCpusBits) {
  std::size_t turn = 0;
  for (const RuleCase& rule : rule_cases()) {
    const Training training{rule, tensors()};
    for (const Setting setting : {kSettings[0], kSettings[++turn % kSettings.size()]}) {
      const auto run = [&] { return train_alone(training, setting); };
      EXPECT_EQ(on_gpu(run), on_cpu(run)) << rule.name << ", " << setting.text();
    }
  }
}

SHARDWISE_ON_EVERY_GPU(CompactOnGpu);

/// Trains steps `begin` to `end` of one run, from a checkpoint unless that is its start.
std::vector<TensorView> train_part(const Placement& placement, int begin, int end,
                                   const std::filesystem::path& folder) {
  const auto part = [&](const Ranks& ranks) {
    const ToyModel model(tensors());
    AnyStageEngine engine("lookahead+adam", model, {{{"amsgrad", 1}}, {{"lr", 0.1}}},
                          placement.options, ranks);
    if (begin > 0) engine.load(folder);
    for (int step = begin; step < end; ++step) {
      for (int turn = ranks->rank(); turn < 6; turn += ranks->size())
        engine.backward(6 * step + turn);
      engine.step(6 / ranks->size());
    }
    if (begin == 0) engine.save(folder);
    return engine.full_parameters();
  };
  return run_on_ranks(placement.ranks, part).front();
}

TEST(CompactCheckpoints, ResumeWithTheSameBitsOnOtherRanks) {
  const ScratchFolder scratch;
  const std::filesystem::path folder = scratch.path() / "saved";
  for (const Setting setting : kSettings) {
    const Bits expected = bits_of(train_part({1, setting.in()}, 0, 13, folder));
    train_part({2, setting.in({.stage = 3, .bucket_size = 1000, .threads = 1})}, 0, 7, folder);
    const Options on_disk{.threads = 1, .offload = Offload::kDisk, .offload_dir = scratch.path()};
    EXPECT_EQ(bits_of(train_part({3, setting.in(on_disk)}, 7, 13, folder)), expected)
        << setting.text();
  }
}

TEST(CompactCheckpoints, LoadIntoAnyOtherSetting) {
  const ScratchFolder scratch;
  const std::vector<Values> start = values_of(ToyModel(tensors()).weights());
  const std::vector<Values> expected = values_of(train_part({}, 0, 5, scratch.path()));
  const std::array<Setting, 4> settings = {{{32, 32}, {24, 8}, {16, 16}, {24, 16}}};
  for (const Setting saved : settings) {
    const Bits at_save = bits_of(train_part({1, saved.in()}, 0, 3, scratch.path()));
    for (const Setting loaded : settings) {
      SCOPED_TRACE(saved.text() + " into " + loaded.text());
      if (loaded.master >= saved.master) {
        EXPECT_EQ(bits_of(train_part({1, loaded.in()}, 3, 3, scratch.path())), at_save);
      }
      if (std::min(loaded.master, saved.master) == 16) continue;
      const auto resumed = values_of(train_part({1, loaded.in()}, 3, 5, scratch.path()));
      EXPECT_LT(relative_error(resumed, expected, start), 0.03);
    }
  }
}

/// One bf16 tensor of equal weights, whose gradients are given.
class OneTensor {
 public:
  static constexpr std::int64_t kSize = 1024;

  OneTensor(std::string_view rule, const Hyperparameters& settings, Setting setting, double weight)
      : weight_(make_tensor(Values(kSize, weight), DType::kBFloat16)),
        engine_(rule, {{"w", {kSize}, weight_}}, {settings}, setting.in()) {}

  void step(const Values& gradient) {
    engine_.add_gradient(0, make_tensor(gradient, DType::kBFloat16));
    engine_.step();
  }
  Values masters() { return values_of(engine_.full_parameters()[0]); }
  double mean() {
    const Values all = masters();
    return std::reduce(all.begin(), all.end()) / kSize;
  }
  Engine& engine() { return engine_; }
  [[nodiscard]] const TensorView& weight() const { return weight_; }

 private:
  TensorView weight_;
  Engine engine_;
};

TEST(CompactMasters, MoveUnderAGradientFarBelowTheirLastPlace) {
  for (const int bits : {24, 16}) {
    // That is a 32nd of the last place, so to the nearest the weights would stand still.
    const double rate = std::ldexp(1, bits == 24 ? -20 : -12);
    OneTensor run("sgd", {{"lr", rate}}, {bits, 32}, 1.5);
    for (int step = 0; step < 200; ++step) run.step(Values(OneTensor::kSize, 1));
    EXPECT_NEAR((1.5 - run.mean()) / (200 * rate), 1, 0.03) << bits;
  }
}

TEST(CompactMasters, FollowAnEditOfTheirWeights) {
  OneTensor run("sgd", {{"lr", 1e-3}}, {24, 32}, 1.5);
  run.step(Values(OneTensor::kSize, 1));
  set_element(run.weight(), 0, 0);
  set_element(run.weight(), 1, -8);
  run.step(Values(OneTensor::kSize, 0));
  const Values masters = run.masters();
  EXPECT_EQ(masters[0], 0);
  EXPECT_NEAR(masters[1], -8, 8.0 / 256);
  EXPECT_NEAR(masters[2], 1.499, 4e-5);
}

TEST(CompactVariances, DecayWhenGradientsShrinkWhateverTheirNeighbours) {
  constexpr double kBeta = 0.999;
  constexpr int kLarge = 50;
  constexpr int kSmall = 600;
  // Neighbours differ by up to 64 times, and without a first moment a step shows the variance.
  Values gradient(OneTensor::kSize);
  for (std::size_t i = 0; i < gradient.size(); ++i) gradient[i] = std::ldexp(1, -(i % 7));
  const Values small = mapped(gradient, [](double g) { return g / 16; });
  const double variance =
      (1 - std::pow(kBeta, kLarge)) * std::pow(kBeta, kSmall) + (1 - std::pow(kBeta, kSmall)) / 256;
  for (const int bits : {16, 8}) {
    OneTensor run("adam", {{"lr", 0}, {"beta1", 0}, {"bias_correction", 0}}, {32, bits}, 0);
    for (int step = 1; step < kLarge + kSmall; ++step) run.step(step <= kLarge ? gradient : small);
    run.engine().set(0, "lr", 1);
    run.step(small);
    const Values ratios =
        mapped(run.masters(), [&](double step) { return 1 / (256 * step * step) / variance; });
    EXPECT_NEAR(std::reduce(ratios.begin(), ratios.end()) / OneTensor::kSize, 1, 0.02) << bits;
    EXPECT_GT(std::ranges::min(ratios), 0.4) << bits;
  }
}

TEST(CompactVariances, NeverBecomeZeroBesideAHugeNeighbour) {
  Values gradient(OneTensor::kSize, 1e-6);
  gradient[0] = 1e3;
  OneTensor run("adam", {{"lr", 1e-3}, {"beta1", 0}, {"eps", 0}}, {32, 8}, 0);
  run.step(gradient);
  run.step(Values(OneTensor::kSize, 0));
  for (const double master : run.masters()) ASSERT_NEAR(master, -1e-3, 1e-6);
}

TEST(CompactOptions, TakeTheBytesThatTheySay) {
  const auto bytes = [](Setting setting) {
    OneTensor run("adamw", {}, setting, 1);
    return static_cast<double>(run.engine().memory().state) / OneTensor::kSize;
  };
  EXPECT_EQ(bytes({24, 8}), 1 + 2 * (1 + 1.0 / 32));
  EXPECT_EQ(bytes({16, 16}), 4);
  EXPECT_THAT(OneTensor("adamw", {}, {24, 8}, 1).engine().describe(),
              HasSubstr("changes the maths"));
}

TEST(CompactOptions, AreRefusedWithWhatToUse) {
  const auto refusal = [](std::string_view rule, Setting setting, DType dtype) {
    const ToyModel model(awkward_tensors({dtype}));
    return thrown<InvalidInput>([&] { Engine(rule, model.parameters(), {{}, {}}, setting.in()); });
  };
  EXPECT_THAT(refusal("adam", {32, 4}, DType::kBFloat16), HasSubstr("must be 32, 16 or 8"));
  EXPECT_THAT(refusal("adam", {8, 32}, DType::kBFloat16), HasSubstr("must be 32, 24 or 16"));
  EXPECT_THAT(refusal("adam", {24, 32}, DType::kFloat32), HasSubstr("param_dtype=torch.bfloat16"));
  EXPECT_THAT(refusal("adam", {16, 32}, DType::kFloat16), HasSubstr("float16 ones are trained"));
  EXPECT_THAT(refusal("onebitadam", {32, 8}, DType::kFloat32), HasSubstr("leave state_bits at 32"));
}

TEST(CompactOptions, CoverAllThatAnyRulesMeasureWrites) {
  for (const RuleCase& rule : rule_cases()) {
    const RuleKind& kind = RuleKind::named(rule.rule);
    const AnyRule made = kind.make(kind.resolve(rule.groups())[0], {1, 1});
    const StateMask written = state_use(&made, Phase::kMeasure).written;
    for (std::size_t i = 0; i < kind.state.size(); ++i) {
      const bool is_compact = state_encoding(kind.state[i], 8) != Encoding::kFloat32;
      EXPECT_TRUE(is_compact ? i < kMaxCompact : !written[i]) << rule.name << kind.state[i];
    }
  }
}

}  // namespace
}  // namespace shardwise::test
