// A run that is saved and loaded goes on with the bits of the unbroken run.
#include <gmock/gmock.h>

#include "support/scratch_folder.h"
#include "support/thrown.h"
#include "support/training.h"

namespace shardwise::test {
namespace {

using ::testing::HasSubstr;

constexpr int kMicroBatches = 5;

struct Job {
  Job(const RuleCase& rule, const ToyTensors& tensors, const Options& options, const Ranks& on,
      std::uint64_t seed)
      : ranks(on), model(tensors, seed), engine(rule.rule, model, rule.groups(), options, on) {}

  void train(int first_step, int end_step) {
    for (int step = first_step; step < end_step; ++step) {
      int mine = 0;
      for (int turn = ranks->rank(); turn < kMicroBatches; turn += ranks->size(), ++mine) {
        engine.backward(step * kMicroBatches + turn);
      }
      engine.step(mine);
      if (step == 0) engine.set(0, "lr", 0.0123);
    }
  }

  Bits bits() {
    Bits all = bits_of(model.weights());
    for (const std::uint32_t word : bits_of(engine.full_parameters())) all.push_back(word);
    return all;
  }

  Ranks ranks;
  ToyModel model;
  AnyStageEngine engine;
};

ToyTensors mixed_tensors() {
  ToyTensors tensors = awkward_tensors(precisions().back().dtypes);
  tensors.push_back({.name = "frozen", .size = 200, .trainable = false});
  tensors.push_back({.name = "buffer", .size = 9, .group = Parameter::kNoGroup});
  return tensors;
}

/// Saves after two steps, and returns the bits after four.
Bits save_halfway(const RuleCase& rule, const ToyTensors& tensors, const Placement& placement,
                  const ScratchFolder& folder) {
  return run_on_ranks(placement.ranks, [&](const Ranks& ranks) {
    Job job(rule, tensors, placement.options, ranks, 0);
    job.train(0, 2);
    job.engine.save(folder.path(), std::string("from rank \0", 11) + std::to_string(ranks->rank()));
    job.train(2, 4);
    return job.bits();
  })[0];
}

void expect_resumes(const RuleCase& rule, const ToyTensors& tensors, const Placement& placement,
                    const ScratchFolder& folder, const Bits& expected) {
  for_each_rank(placement.ranks, [&](const Ranks& ranks) {
    Job job(rule, tensors, placement.options, ranks, 1 + ranks->rank());
    EXPECT_EQ(job.engine.load(folder.path()), std::string("from rank \0"
                                                          "0",
                                                          12));
    job.train(2, 4);
    EXPECT_TRUE(job.bits() == expected) << rule.name << ", loaded at " << placement.text();
  });
}

TEST(Checkpoint, EveryPlacementLoadsEveryOther) {
  const RuleCase rule = {"lamb", "lamb", {{"lr", 0.1}}};
  for (const Placement& saving : default_placements()) {
    SCOPED_TRACE("saved at " + saving.text());
    const ScratchFolder folder;
    const Bits expected = save_halfway(rule, mixed_tensors(), saving, folder);
    for (const Placement& loading : default_placements()) {
      expect_resumes(rule, mixed_tensors(), loading, folder, expected);
    }
  }
}

TEST(Checkpoint, EveryRuleResumes) {
  for (const RuleCase& rule : rule_cases()) {
    const ScratchFolder folder;
    const Bits expected = save_halfway(rule, mixed_tensors(), {2, {.threads = 1}}, folder);
    const Placement other = {3, {.stage = 1, .bucket_size = 384, .threads = 1}};
    expect_resumes(rule, mixed_tensors(), other, folder, expected);
  }
}

TEST(Checkpoint, SeveralShardGroupsResume) {
  for (const Placement& placement : hybrid_placements()) {
    const ScratchFolder folder;
    const RuleCase rule = {"adamw", "adamw", {{"lr", 0.1}}};
    const Bits expected = save_halfway(rule, mixed_tensors(), placement, folder);
    expect_resumes(rule, mixed_tensors(), placement, folder, expected);
  }
}

TEST(Checkpoint, TensorsOfManyPiecesResume) {
  const ToyTensors tensors = {{.name = "long", .size = 1'200'001}};
  const RuleCase rule = {"sgd", "sgd", {{"lr", 0.1}, {"momentum", 0.9}}};
  const ScratchFolder folder;
  const ToyModel saved(tensors);
  const TensorView gradient = saved.gradient(0, 0);

  Engine engine(rule.rule, saved.parameters(), rule.groups(), {.threads = 1});
  engine.add_gradient(0, gradient);
  engine.step();
  engine.save(folder.path());
  engine.add_gradient(0, gradient);
  engine.step();

  for_each_rank(2, [&](const Ranks& ranks) {
    const ToyModel model(tensors, 1);
    Engine other(rule.rule, model.parameters(), rule.groups(), {.threads = 1}, ranks);
    other.load(folder.path());
    other.add_gradient(0, gradient);
    other.step();
    EXPECT_TRUE(bits_of(model.weights()) == bits_of(saved.weights()));
  });
}

TEST(Checkpoint, RawBuffersAreRankZeros) {
  const ScratchFolder folder;
  for_each_rank(2, [&](const Ranks& ranks) {
    std::string bytes = "start";
    const TensorView view{bytes.data(), std::ssize(bytes), DType::kByte};
    Engine engine("sgd", {{"bytes", {}, view, Parameter::kNoGroup}}, {{}}, {}, ranks);
    bytes[0] = static_cast<char>('0' + ranks->rank());
    engine.save(folder.path());
    bytes[1] = '?';
    EXPECT_EQ(engine.load(folder.path()), "");
    EXPECT_EQ(bytes, "0tart");
  });
}

TEST(Checkpoint, AnotherModelOrOptimizerIsRefusedAndNothingChanges) {
  const RuleCase adam = {"adam", "adam", {{"lr", 0.1}}};
  const ScratchFolder folder;
  save_halfway(adam, mixed_tensors(), {2, {.threads = 1}}, folder);

  const auto expect_refused = [&](const RuleCase& rule, const auto& edit, const std::string& why) {
    ToyTensors tensors = mixed_tensors();
    edit(tensors);
    for_each_rank(3, [&](const Ranks& ranks) {
      Job job(rule, tensors, {.threads = 1}, ranks, 1);
      Job untouched(rule, tensors, {.threads = 1}, ranks, 1);
      job.train(0, 1);
      EXPECT_THAT(thrown<InvalidInput>([&] { job.engine.load(folder.path()); }), HasSubstr(why));
      job.train(1, 2);
      untouched.train(0, 2);
      EXPECT_TRUE(job.bits() == untouched.bits()) << why;
    });
  };
  expect_refused(
      {"lion", "lion", adam.settings}, [](auto&) {}, "saved by adam, but this is lion");
  expect_refused(
      adam, [](auto& all) { all.pop_back(); }, "has 'buffer', but this model does not");
  expect_refused(
      adam, [](auto& all) { all[1].name = "uno"; }, "it has no 'uno'");
  expect_refused(
      adam, [](auto& all) { all[1].size = 2; }, "'one' is float32 [1], but this");
  expect_refused(
      adam, [](auto& all) { all[1].dtype = DType::kBFloat16; }, "is bfloat16 [1]");
  expect_refused(
      adam, [](auto& all) { all[1].group = 0; }, "'one' is in group 1, but here");
}

}  // namespace
}  // namespace shardwise::test
