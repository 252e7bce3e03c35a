// A GPU's buckets follow the model, and what was saved with smaller ones still loads.
#include <gmock/gmock.h>

#include "api/built_in.h"
#include "checkpoint/local_state.h"
#include "engine/core.h"
#include "schedule/counts.h"
#include "schedule/recording_gpu.h"
#include "schedule/recording_ranks.h"
#include "schedule/training.h"

namespace shardwise::schedule {
namespace {

TEST(GpuBuckets, HoldAWholeBlockAtStage3) {
  Architecture shallow = kLlama70B;
  shallow.blocks = 8;
  for (const Architecture& architecture : {shallow, kLlama70B, kMixtral}) {
    const Counts counts = count_step(record_training({architecture, 64, {.stage = 3}}).trace);
    // Each unit is gathered twice and reduced once, but for the root and the last block.
    EXPECT_EQ(counts.data_collectives, 3 * (architecture.blocks + 1) - 2 + 1);
  }
}

TEST(GpuBuckets, AStateDictWithTheFirstReleasesSizeLoadsAsTheErrorSays) {
  Trace trace;
  RecordingGpu gpu(trace);
  constexpr std::int64_t kSize = 1 << 28;
  const std::vector<Parameter> model = {{"w", {kSize}, gpu.allocate(DType::kFloat32, kSize)}};
  const auto engine_with = [&](std::optional<std::int64_t> bucket_size) {
    return std::make_unique<EngineCore>(
        built_in_updater("adamw"), model, std::vector<Hyperparameters>(1),
        Options{.bucket_size = bucket_size}, recording_ranks(trace, 2));
  };
  const auto first_release = engine_with(4'194'304);
  const LocalState saved = local_state(*first_release);

  EXPECT_THAT([&] { restore_local_state(*engine_with({}), saved); },
              testing::ThrowsMessage<InvalidInput>(testing::EndsWith("pass bucket_size=4194304")));
  EXPECT_NO_THROW(restore_local_state(*engine_with(4'194'304), saved));
}

}  // namespace
}  // namespace shardwise::schedule
