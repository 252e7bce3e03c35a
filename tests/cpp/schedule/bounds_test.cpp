// A step of Llama 7B has few collectives and few waits. benchmarks/schedule/counts.h defines them.
#include <gtest/gtest.h>

#include <tuple>

#include "schedule/counts.h"
#include "schedule/fsdp2.h"
#include "schedule/training.h"
#include "util/text.h"

namespace shardwise::schedule {
namespace {

using Case = std::tuple<int, int, std::string_view, bool>;

class LlamaStep : public testing::TestWithParam<Case> {
 protected:
  static Job job() {
    const auto [ranks, stage, rule, overlaps] = GetParam();
    return {kLlama7B, ranks, {.stage = stage, .overlap_step = overlaps}, rule};
  }

  static Counts count(const Job& job) { return count_step(record_training(job).trace); }

  /// Returns the bytes that a rank sends to gather or reduce the whole model in 16 bits.
  static double bytes_of_one_pass() {
    return 2.0 * static_cast<double>(Model(kLlama7B).size()) * (job().ranks - 1) / job().ranks;
  }
};

TEST_P(LlamaStep, HasFewCollectivesAndOneWaitForTheDevice) {
  const Counts counts = count(job());
  EXPECT_LE(counts.data_collectives, 125);
  EXPECT_LE(counts.blocking_exchanges, 4);
  EXPECT_EQ(counts.device_waits, 1);
  RecordProperty("other_exchanges", counts.other_exchanges);
}

TEST_P(LlamaStep, HasNoMoreExchangesWithTwiceTheBlocks) {
  Job deeper = job();
  deeper.architecture.blocks *= 2;
  const Counts counts = count(deeper);
  EXPECT_LE(counts.blocking_exchanges, 4);
  EXPECT_EQ(counts.other_exchanges, count(job()).other_exchanges);
  EXPECT_EQ(counts.device_waits, 1);
}

// The bounds would mean nothing if the recorded step left some of its work out.
TEST_P(LlamaStep, SendsEveryGradientAndWeight) {
  // Gradients travel in bf16 inside one node, and are reduce-scattered in fp32 between several.
  const int passes = (job().ranks > kRanksPerNode ? 2 : 1) + (job().options.stage == 3 ? 2 : 1);
  // At stage 3, the root and the last block are gathered only once.
  const double saved = job().options.stage == 3 ? 0.07 : 0;
  const auto sent = static_cast<double>(count(job()).bytes_sent);
  EXPECT_NEAR(sent / bytes_of_one_pass(), passes - saved, 0.02);
}

TEST_P(LlamaStep, HoldsAFewBucketsInMessageBuffers) {
  // The default bucket grows with the model. This one holds a block, or the root.
  constexpr std::int64_t kBucket = 1 << 28;
  Job deeper = job();
  deeper.options.bucket_size = kBucket;
  deeper.architecture.blocks *= 2;
  const std::int64_t peak = record_training(deeper).peak_buffer_bytes;
  EXPECT_GT(peak, kBucket);
  EXPECT_LE(peak, 4 * kBucket * item_size(DType::kFloat32));
}

TEST_P(LlamaStep, HasReachedItsSteadyState) {
  Trace trace = record_training(job()).trace;
  trace.begin_step();
  Counts next = count_step(trace, kWarmUpSteps + 1);
  const Counts counts = count_step(trace);
  // No forward follows the last step, for its gathers to overlap.
  next.overlapped_bytes = counts.overlapped_bytes;
  EXPECT_EQ(next, counts);
}

class OverlappingLlamaStep : public LlamaStep {};

TEST_P(OverlappingLlamaStep, SendsNineTenthsOfItsBytesBesideCompute) {
  EXPECT_GE(count(job()).overlapped_share(), 0.9);
}

std::string name_of(const testing::TestParamInfo<Case>& info) {
  const auto [ranks, stage, rule, overlaps] = info.param;
  return concat(ranks, "ranks_stage", stage, "_", rule, overlaps ? "_overlap_step" : "");
}

template <class Overlaps>
auto cases(const Overlaps& overlaps) {
  return testing::Combine(testing::Values(8, 512), testing::Values(2, 3),
                          testing::Values("adamw", "lamb"), overlaps);
}

INSTANTIATE_TEST_SUITE_P(Schedule, LlamaStep, cases(testing::Bool()), name_of);
INSTANTIATE_TEST_SUITE_P(Schedule, OverlappingLlamaStep, cases(testing::Values(true)), name_of);

TEST(RecordedStep, WithoutOverlapStepStage2GathersBesideNoCompute) {
  // On 8 ranks the gathers are half of the bytes.
  EXPECT_LE(count_step(record_training({}).trace).overlapped_share(), 0.5);
}

TEST(RecordedStep, KeepingUnitsUntilTheStepGathersThemOnce) {
  const Options options = {.stage = 3, .reshard_after = ReshardAfter::kStep};
  const auto sent = [](const Job& job) {
    return static_cast<double>(count_step(record_training(job).trace).bytes_sent);
  };
  EXPECT_NEAR(sent({kLlama7B, 8, options, "adamw", 4}) / sent({kLlama7B, 8, {}, "adamw", 4}), 1,
              0.001);
}

TEST(Models, HaveThePublishedSizes) {
  EXPECT_EQ(Model(kLlama7B).size(), 6'738'415'616);
  EXPECT_EQ(Model(kLlama70B).size(), 68'976'648'192);
  EXPECT_EQ(Model(kMixtral).size(), 46'702'792'704);
}

TEST(Fsdp2Model, HasThreeCollectivesForEachBlockAndNoWaits) {
  const Counts counts = count_step(model_fsdp2({kLlama7B, 8, {.stage = 3}}, DType::kFloat32));
  // The root is gathered once and reduced once, and the clip adds up the norm.
  EXPECT_EQ(counts.data_collectives, 3 * kLlama7B.blocks + 3);
  EXPECT_EQ(counts.blocking_exchanges + counts.other_exchanges + counts.device_waits, 0);
  EXPECT_GE(counts.overlapped_share(), 0.9);
}

}  // namespace
}  // namespace shardwise::schedule
