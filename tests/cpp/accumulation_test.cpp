// Gradients are summed in fp32, whatever their dtype. SGD from zero at rate 1 shows their mean.
#include <gmock/gmock.h>

#include "support/training.h"

namespace shardwise::test {
namespace {

const std::vector<Hyperparameters> kUnitRate = {{{"lr", 1}}};

/// The parameter says whether all micro-batches but the last run under set_sync(false).
class Accumulation : public testing::TestWithParam<bool> {};

TEST_P(Accumulation, SixtyFourBf16GradientsPerRankKeepFp32Precision) {
  constexpr int kPerRank = 64;
  const ToyTensors tensors = {
      {.name = "w", .size = 300, .dtype = DType::kBFloat16, .magnitude = 0}};
  for (const Placement& placement : all_placements()) {
    const auto masters = run_on_ranks(placement.ranks, [&](const Ranks& ranks) {
      const ToyModel model(tensors);
      AnyStageEngine engine("sgd", model, kUnitRate, placement.options, ranks);
      for (int turn = 0; turn < kPerRank; ++turn) {
        engine.set_sync(!GetParam() || turn == kPerRank - 1);
        engine.backward(turn * ranks->size() + ranks->rank());
      }
      engine.step(kPerRank);
      return engine.full_parameters();
    });
    Reference reference("sgd", ToyModel(tensors), kUnitRate);
    for (int turn = 0; turn < kPerRank * placement.ranks; ++turn) reference.backward(turn);
    reference.step(kPerRank * placement.ranks);
    EXPECT_LE(reference.error_of(masters.front()), 1e-6) << placement.text();
  }
}

TEST_P(Accumulation, SmallBf16GradientsAreNotLostBesideALargeOne) {
  for (const int stage : {0, 1, 2, 3}) {
    const auto weights = run_on_ranks(2, [&](const Ranks& ranks) {
      const ToyModel model({{.name = "w", .size = 3, .dtype = DType::kBFloat16, .magnitude = 0}});
      AnyStageEngine engine("sgd", model, kUnitRate, {.stage = stage}, ranks);
      for (int turn = 0; turn <= 256; ++turn) {
        engine.set_sync(!GetParam() || turn == 256);
        engine.add_gradient(0, make_tensor(Values(3, turn == 0 ? 1 : 0x1p-9), DType::kBFloat16));
        engine.finish_backward();
      }
      engine.step();
      return values_of(model.weights()[0]);
    });
    EXPECT_THAT(weights, testing::Each(Values(3, -1.5))) << "stage " << stage;
  }
}

INSTANTIATE_TEST_SUITE_P(Sync, Accumulation, testing::Bool(),
                         [](const auto& local) { return local.param ? "last" : "always"; });

TEST(LocalAccumulation, SavesTrafficAtStagesZeroAndOne) {
  const auto bytes_sent = [](int stage, int micro_batches) {
    return run_on_ranks(2, [&](const Ranks& ranks) {
      const ToyModel model(awkward_tensors());
      Engine engine("sgd", model.parameters(), {{}, {}}, {.stage = stage}, ranks);
      for (int turn = 0; turn < micro_batches; ++turn) {
        engine.set_sync(turn == micro_batches - 1);
        model.backward(engine, turn);
      }
      return engine.step(micro_batches).bytes_sent;
    })[0];
  };
  EXPECT_EQ(bytes_sent(0, 4), bytes_sent(0, 1));
  EXPECT_EQ(bytes_sent(1, 4), bytes_sent(1, 1));
  EXPECT_GT(bytes_sent(2, 4), 2 * bytes_sent(2, 1));
}

}  // namespace
}  // namespace shardwise::test
