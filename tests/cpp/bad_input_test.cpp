// One rank's mistake is an error on every rank that names it, before anything changes.
#include <gmock/gmock.h>

#include <cmath>
#include <functional>
#include <latch>

#include "support/thrown.h"
#include "support/training.h"

namespace shardwise::test {
namespace {

using namespace std::chrono_literals;
using testing::Each;
using testing::HasSubstr;

constexpr int kRanks = 3;
constexpr int kCulprit = 1;
const auto kByName = [](const auto& mistake) { return mistake.param.name; };

struct Arguments {
  std::string rule;
  std::vector<Parameter> parameters;
  std::vector<Hyperparameters> groups;
  Options options;
};

struct SetUpMistake {
  std::string name;
  void (*make)(Arguments&);
  std::string message;
};

const std::vector<SetUpMistake> kSetUpMistakes = {
    {"unknown_rule", [](Arguments& a) { a.rule = "adamx"; }, "adamx"},
    {"another_rule", [](Arguments& a) { a.rule = "lion"; }, "lion"},
    {"negative_rate", [](Arguments& a) { a.groups[1]["lr"] = -0.25; }, "-0.25"},
    {"nan_decay", [](Arguments& a) { a.groups[0]["weight_decay"] = std::nan(""); }, "weight_decay"},
    {"beta_of_one", [](Arguments& a) { a.groups[0]["beta1"] = 1; }, "beta1"},
    {"unknown_setting", [](Arguments& a) { a.groups[0]["momentum"] = 0.9; }, "momentum"},
    {"another_rate", [](Arguments& a) { a.groups[0]["lr"] = 0.125; }, "0.125"},
    {"unknown_stage", [](Arguments& a) { a.options.stage = 7; }, "stage"},
    {"another_stage", [](Arguments& a) { a.options.stage = 1; }, "stage"},
    {"negative_clip_norm", [](Arguments& a) { a.options.clip_norm = -1; }, "clip_norm"},
    {"another_clip_norm", [](Arguments& a) { a.options.clip_norm = 2; }, "clip_norm"},
    {"uneven_groups", [](Arguments& a) { a.options.shard_group_size = 2; }, "shard_group_size"},
    {"empty_buckets", [](Arguments& a) { a.options.bucket_size = 0; }, "bucket_size"},
    {"no_threads", [](Arguments& a) { a.options.threads = 0; }, "threads"},
    {"zero_loss_scale", [](Arguments& a) { a.options.loss_scale = {.initial = 0}; }, "loss_scale"},
    {"loss_scale_below_its_minimum",
     [](Arguments& a) { a.options.loss_scale = {.initial = 4, .minimum = 8}; },
     "starts at 4, below its minimum of 8"},
    {"missing_tensor", [](Arguments& a) { a.parameters.pop_back(); }, "head"},
    {"another_shape",
     [](Arguments& a) {
       a.parameters[0].shape = {7, 100};
     },
     "embedding"},
    {"wrong_shape",
     [](Arguments& a) {
       a.parameters[0].shape = {-7, -100};
     },
     "embedding"},
    {"frozen_here", [](Arguments& a) { a.parameters[0].trainable = false; }, "embedding"},
    {"unknown_group", [](Arguments& a) { a.parameters[0].group = 2; }, "group 2"},
    {"no_memory", [](Arguments& a) { a.parameters[0].weight.data = nullptr; }, "embedding"},
    {"repeated_name", [](Arguments& a) { a.parameters[0].name = "head"; }, "named 'head'"},
    {"shared_memory",
     [](Arguments& a) { a.parameters[1].weight = a.parameters[0].weight.slice(9, 1); },
     "share memory"},
};

class BadSetUp : public testing::TestWithParam<SetUpMistake> {};

TEST_P(BadSetUp, IsRefusedByAllRanks) {
  const auto messages = run_on_ranks(kRanks, [](const Ranks& ranks) {
    const ToyModel model(awkward_tensors(), ranks->rank());
    const Bits before = bits_of(model.weights());
    Arguments a{"adamw", model.parameters(), {{}, {}}, {}};
    if (ranks->rank() == kCulprit) GetParam().make(a);
    std::string message = thrown<InvalidInput>(
        [&] { const Engine engine(a.rule, a.parameters, a.groups, a.options, ranks); });
    EXPECT_EQ(bits_of(model.weights()), before);
    return message;
  });
  EXPECT_THAT(messages, Each(HasSubstr(GetParam().message)));
}

INSTANTIATE_TEST_SUITE_P(OnOneRank, BadSetUp, testing::ValuesIn(kSetUpMistakes), kByName);

struct StepMistake {
  std::string name;
  /// Takes the place of the culprit's step().
  void (*make)(Engine&);
  std::string message;
};

void step_with_gradient(Engine& engine, std::size_t size, DType dtype) {
  engine.add_gradient(0, make_tensor(Values(size), dtype));
  engine.step();
}

void step_at_rate(Engine& engine, double rate) {
  engine.set(0, "lr", rate);
  engine.step();
}

const std::vector<StepMistake> kStepMistakes = {
    {"short_gradient", [](Engine& e) { step_with_gradient(e, 699, DType::kFloat32); }, "embedding"},
    {"wrong_dtype", [](Engine& e) { step_with_gradient(e, 700, DType::kBFloat16); }, "embedding"},
    {"negative_rate", [](Engine& e) { step_at_rate(e, -0.25); }, "-0.25"},
    {"another_rate", [](Engine& e) { step_at_rate(e, 0.125); }, "0.125"},
    {"negative_count", [](Engine& e) { e.step(-1); }, "micro_batches"},
    {"another_call", [](Engine& e) { std::ignore = e.full_parameters(); }, "full_parameters"},
    {"lone_discard",
     [](Engine& e) {
       e.discard_gradients();
       e.step();
     },
     "discarded"},
};

class BadStep : public testing::TestWithParam<StepMistake> {};

TEST_P(BadStep, IsRefusedByAllRanksAndLeavesNoTrace) {
  const auto run = [](int stage, bool with_mistake) {
    return run_on_ranks(kRanks, [&](const Ranks& ranks) {
      const ToyModel model(awkward_tensors());
      Engine engine("adamw", model.parameters(), {{{"lr", 0.1}}, {}}, {.stage = stage}, ranks);
      model.backward(engine, ranks->rank());
      engine.step();
      if (with_mistake) {
        const Bits before = bits_of(model.weights());
        model.backward(engine, 100);
        const auto attempt = [&] {
          if (ranks->rank() == kCulprit) return GetParam().make(engine);
          engine.step();
        };
        EXPECT_THAT(thrown<InvalidInput>(attempt), HasSubstr(GetParam().message));
        EXPECT_EQ(bits_of(model.weights()), before);
        engine.discard_gradients();
        engine.set(0, "lr", 0.1);
      }
      model.backward(engine, 10 + ranks->rank());
      engine.step();
      return bits_of(model.weights());
    });
  };
  for (const int stage : {0, 1, 2}) EXPECT_EQ(run(stage, true), run(stage, false));
}

INSTANTIATE_TEST_SUITE_P(OnOneRank, BadStep, testing::ValuesIn(kStepMistakes), kByName);

TEST(BadCall, NamesTheIndexOrCountAtFault) {
  const ToyModel model({{"w", 1}});
  Engine engine("sgd", model.parameters(), {{}});
  EXPECT_THAT(thrown<InvalidInput>([&] { engine.add_gradient(4, {}); }), HasSubstr("tensor 4"));
  EXPECT_THAT(thrown<InvalidInput>([&] { engine.unfreeze(5); }), HasSubstr("tensor 5"));
  EXPECT_THAT(thrown<InvalidInput>([&] { engine.set(6, "lr", 1); }), HasSubstr("group 6"));
  EXPECT_THAT(thrown<InvalidInput>([&] { engine.step(0); }), HasSubstr("micro_batches"));
}

TEST(LostRank, FailsTheOthersAndThenTheEngineRefusesWork) {
  for_each_rank(kRanks, [](const Ranks& ranks) {
    const ToyModel model(awkward_tensors());
    Engine engine("sgd", model.parameters(), {{}, {}}, {}, ranks);
    model.backward(engine, 0);
    if (ranks->rank() == kCulprit) return;
    const Bits before = bits_of(model.weights());
    EXPECT_THAT(thrown<CommunicationError>([&] { engine.step(); }), HasSubstr("step"));
    EXPECT_THAT(thrown<Error>([&] { engine.step(); }), HasSubstr("cannot go on"));
    EXPECT_EQ(bits_of(model.weights()), before);
  });
}

TEST(LostRank, ThatNeverArrivesTimesTheOthersOut) {
  std::latch all_done(kRanks);
  const auto work = [&](const Ranks& ranks) {
    if (ranks->rank() != kCulprit) {
      const ToyModel model({{"w", 1}});
      const auto set_up = [&] { const Engine engine("sgd", model.parameters(), {{}}, {}, ranks); };
      EXPECT_THAT(thrown<CommunicationError>(set_up), HasSubstr("timed out"));
    }
    all_done.arrive_and_wait();
  };
  for_each_rank(kRanks, work, 20ms);
}

}  // namespace
}  // namespace shardwise::test
