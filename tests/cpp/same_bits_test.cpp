// With the ordered reduction and the default mesh, how a run is sharded changes no bit.
#include <gtest/gtest.h>

#include "support/simd_targets.h"
#include "support/training.h"

namespace shardwise::test {
namespace {

constexpr double kClipNorm = 1;

Outcome train_alone(const Training& training) {
  return train(training, {.stage = 0, .threads = 1}, single_rank());
}

void expect_same_bits(const Outcome& actual, const Outcome& expected) {
  ASSERT_EQ(bits_of(actual.masters), bits_of(expected.masters));
  ASSERT_EQ(bits_of(actual.weights), bits_of(expected.weights));
  for (std::size_t step = 0; step < expected.reports.size(); ++step) {
    ASSERT_LT(expected.reports[step].clip_factor, 1) << "clipping must take part";
    ASSERT_EQ(actual.reports[step].grad_norm, expected.reports[step].grad_norm);
    ASSERT_EQ(actual.reports[step].trust_ratios, expected.reports[step].trust_ratios);
  }
}

class SameBits : public testing::TestWithParam<RuleCase> {};

TEST_P(SameBits, AcrossRanksStagesAndBucketSizes) {
  Random random{1};
  for (const Precision& precision : precisions()) {
    const Training training{GetParam(), awkward_tensors(precision.dtypes), kClipNorm};
    const Outcome expected = train_alone(training);
    std::vector<Placement> placements = default_placements();
    placements.push_back({.ranks = 7, .options = {}});  // Two of them get no micro-batch.
    for (Placement& placement : placements) {
      placement.options.bucket_size = random.pick<std::int64_t>({1, 300, 1000, 1 << 22});
      placement.options.overlap_step = random.one_in(2);
      if (placement.options.stage == 3) {
        placement.options.reshard_after =
            random.pick({ReshardAfter::kForward, ReshardAfter::kBackward, ReshardAfter::kStep});
      }
      SCOPED_TRACE(precision.name + ", " + placement.text());
      for (const Outcome& outcome : train(training, placement)) {
        ASSERT_NO_FATAL_FAILURE(expect_same_bits(outcome, expected));
      }
    }
  }
}

TEST_P(SameBits, AcrossInstructionSets) {
  const Training training{GetParam(), awkward_tensors(precisions().back().dtypes), kClipNorm};
  const Outcome expected = train_alone(training);
  for_each_simd_target([&](const std::string& target) {
    SCOPED_TRACE(target);
    expect_same_bits(train_alone(training), expected);
  });
}

INSTANTIATE_TEST_SUITE_P(Rules, SameBits, testing::ValuesIn(plain_rule_cases()),
                         [](const auto& rule) { return rule.param.name; });

TEST(SameBitsOnLargeTensors, AcrossThreadCounts) {
  // Small jobs run on one thread, whatever the option says.
  const Training training{
      .rule = {"lamb", "lamb", {{"lr", 0.1}}},
      .tensors = {{"first", 270'001}, {"second", 140'003, DType::kBFloat16}},
      .clip_norm = kClipNorm,
      .steps = 2,
      .micro_batches = 3,
  };
  const Outcome expected = train_alone(training);
  for (const Placement& placement :
       {Placement{1, {.threads = 2}}, Placement{1, {.threads = 5}}, Placement{2, {.threads = 3}}}) {
    SCOPED_TRACE(placement.text());
    for (const Outcome& outcome : train(training, placement)) expect_same_bits(outcome, expected);
  }
}

}  // namespace
}  // namespace shardwise::test
