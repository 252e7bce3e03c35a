// Shard groups that exchange their sums at 16 or 8 bits. The engine's suite runs on the simulated
// GPU too, so these comparisons of bits hold for both sets of kernels.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "api/estimate.h"
#include "checkpoint/local_state.h"
#include "support/devices.h"
#include "support/rounded_exchange.h"
#include "support/scratch_folder.h"
#include "support/simd_targets.h"
#include "support/thrown.h"
#include "support/training.h"
#include "util/text.h"

namespace shardwise::test {
namespace {

using testing::HasSubstr;

constexpr int kSteps = 4;
constexpr int kMicroBatches = 7;
constexpr float kRate = 0.25F;

class Trainer : public AnyStageEngine {
 public:
  using AnyStageEngine::AnyStageEngine;
  using AnyStageEngine::core;

  /// Runs this rank's share of a step's micro-batches, and returns its size.
  int run_passes(int step) {
    const DeviceMesh& mesh = core().context().plan.mesh;
    int mine = 0;
    for (int turn = mesh.dp_rank(); turn < kMicroBatches; turn += mesh.dp_size(), ++mine) {
      backward(step * kMicroBatches + turn);
    }
    return mine;
  }

  Bits train(int from, int to) {
    for (int number = from; number < to; ++number) step(run_passes(number));
    return bits_of(full_parameters());
  }

  Bits errors() {
    std::vector<TensorView> all;
    core().all_state()[1]->visit(Access::kRead, [&](std::span<const StatePiece> pieces) {
      for (const StatePiece& piece : pieces) all.push_back(piece.values);
    });
    return bits_of(all);
  }
};

std::vector<Hyperparameters> sgd() { return {{{"lr", kRate}}, {{"lr", kRate}}}; }

std::vector<Hyperparameters> freezing(std::string_view rule, int after) {
  Hyperparameters group = {{"lr", 0.01}, {"beta2", 0.9}};
  group[rule == "zerooneadam" ? "var_freeze_step" : "freeze_step"] = after;
  if (rule == "zerooneadam") group["var_update_scaler"] = 2;
  return {group, group};
}

Options options_for(int bits, int stage, int group_size, std::int64_t bucket_size = 256) {
  return {.stage = stage,
          .shard_group_size = group_size,
          .bucket_size = bucket_size,
          .threads = 1,
          .exchange_bits = bits};
}

/// Returns each group's sum of one tensor's gradients in a step.
std::vector<Floats> group_sums(const ToyModel& model, std::size_t tensor, int step, int ranks,
                               int group_size) {
  std::vector<Floats> sums(ranks / group_size, Floats(model.weights()[tensor].size));
  for (int turn = 0; turn < kMicroBatches; ++turn) {
    const Floats gradient = floats_of(model.gradient(tensor, step * kMicroBatches + turn));
    Floats& sum = sums[turn % ranks / group_size];
    for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += gradient[i];
  }
  return sums;
}

Bits simulate_sgd(const ToyTensors& tensors, int bits, int ranks, int group_size) {
  const UsingDevice device(TestDevice::kCpu);
  const ToyModel model(tensors);
  Bits all;
  for (std::size_t tensor = 0; tensor < model.size(); ++tensor) {
    Floats weights = floats_of(model.weights()[tensor]);
    RoundedExchange exchange(bits, ranks / group_size, weights.size());
    for (int step = 0; step < kSteps; ++step) {
      const Floats total = exchange(group_sums(model, tensor, step, ranks, group_size));
      for (std::size_t i = 0; i < weights.size(); ++i) {
        weights[i] -= kRate * (total[i] * static_cast<float>(1.0 / kMicroBatches));
      }
    }
    for (const float weight : weights) all.push_back(std::bit_cast<std::uint32_t>(weight));
  }
  return all;
}

Values awkward_values(Random& random, std::int64_t size, int kind) {
  constexpr std::array kMagnitudes = {1.0, 0.0, 1e-41, 3e37, 1.0, 1.0, 1.0};
  Values values = random_values(random, size, kMagnitudes.at(kind));
  if (size > 0 && kind >= 4) values.back() = std::array<double, 3>{INFINITY, NAN, 3.4e38}[kind - 4];
  return values;
}

void expect_kernels_follow(Random& random, Extent extent, int kind, int terms) {
  const auto make = [&](const Values& values) {
    return make_tensor(values, DType::kFloat32, extent.misalignment);
  };
  const TensorView values = make(awkward_values(random, extent.size, kind));
  const TensorView errors = make(random_values(random, extent.size, kind == 2 ? 1e-42 : 0.01));
  const TensorView total = make(Values(extent.size, NAN));
  Floats expected_errors = floats_of(errors);
  const Floats sent = through_8_bits(floats_of(values), expected_errors);

  const auto backend = shardwise::Placement::beside(values, 1).make_backend();
  const Int8Blocks blocks{backend->allocate(DType::kByte, extent.size),
                          backend->allocate(DType::kBFloat16, (extent.size + 127) / 128)};
  backend->encode_int8(std::array{Int8Encode{values, errors, blocks}});
  backend->add_int8(std::array{Int8Sum{total, std::vector(terms, blocks), true}});

  EXPECT_EQ(floats_of(errors), expected_errors);
  const Floats found = floats_of(total);
  for (std::size_t i = 0; i < sent.size(); ++i) {
    float sum = 0;
    for (int term = 0; term < terms; ++term) sum += sent[i];
    ASSERT_TRUE(found[i] == sum || (std::isnan(found[i]) && std::isnan(sum))) << "element " << i;
  }
}

TEST(ExchangeBits, KernelsRoundAlikeAcrossInstructionSets) {
  Random random{3};
  for_each_simd_target([&](const std::string& target) {
    for (const Extent& extent : awkward_extents()) {
      for (int kind = 0; kind < 7 && !HasFailure(); ++kind) {
        SCOPED_TRACE(concat(target, ", ", extent.size, " elements of kind ", kind));
        expect_kernels_follow(random, extent, kind, 2);
      }
    }
  });
}

TEST(ExchangeBits, KernelsTakeSeveralChunksAndManyTerms) {
  Random random{4};
  for (const Extent extent : {Extent{8192 + 131, 0}, Extent{8192 + 5, 1}, Extent{3, 0}}) {
    for (int kind = 0; kind < 7; ++kind) {
      SCOPED_TRACE(concat(extent.size, " elements of kind ", kind));
      expect_kernels_follow(random, extent, kind, kind == 0 ? 11 : 1);
    }
  }
}

TEST(ExchangeBits, GivesTheBitsOfASerialSimulation) {
  struct Case {
    int ranks, stage, group_size, bucket_size;
    Offload offload = Offload::kNone;
  };
  const ScratchFolder folder;
  const ToyTensors tensors = awkward_tensors(precisions().back().dtypes);
  for (const int bits : {16, 8}) {
    for (const Case& c : {Case{2, 0, 1, 256}, Case{3, 0, 1, 1 << 20, Offload::kCpu},
                          Case{4, 1, 2, 256, Offload::kDisk}, Case{6, 2, 2, 1024},
                          Case{4, 3, 2, 256, Offload::kCpu}, Case{3, 3, 1, 256}}) {
      SCOPED_TRACE(concat(bits, " bits, stage ", c.stage, " on ", c.ranks));
      Options options = options_for(bits, c.stage, c.group_size, c.bucket_size);
      options.offload = c.offload;
      options.overlap_step = c.offload == Offload::kCpu;
      if (c.offload == Offload::kDisk) options.offload_dir = folder.path();
      const Bits expected = simulate_sgd(tensors, bits, c.ranks, c.group_size);
      for_each_rank(c.ranks, [&](const Ranks& ranks) {
        Trainer engine("sgd", ToyModel(tensors), sgd(), options, ranks);
        EXPECT_TRUE(engine.train(0, kSteps) == expected);
      });
    }
  }
}

TEST(ExchangeBits, ErrorFeedbackDeliversWhatIsTooSmallForOneStep) {
  constexpr int kLongRun = 100;
  // The second element is a quarter of the smallest amount that can be sent beside the first.
  const Values gradient = {1, 0.002};
  for_each_rank(2, [&](const Ranks& ranks) {
    const ToyModel model({{.name = "pair", .size = 2, .magnitude = 0}});
    Trainer engine("sgd", model, {{{"lr", 1}}}, options_for(8, 0, 1), ranks);
    for (int step = 0; step < kLongRun; ++step) {
      engine.add_gradient(0, make_tensor(gradient, DType::kFloat32));
      engine.step();
    }
    EXPECT_NEAR(values_of(model.weights()[0])[1], -kLongRun * gradient[1], 1.0 / 127);
  });
}

TEST(ExchangeBits, SkippedStepsAndDiscardedGradientsLeaveNoTrace) {
  // The overflow halves the loss scale, which must not change what the errors stand for.
  const ToyTensors tensors = awkward_tensors(precisions().back().dtypes);
  for (const int bits : {16, 8}) {
    Options options = options_for(bits, 2, 2);
    options.loss_scale = LossScale{.initial = 1024, .hysteresis = 1};
    const Bits expected = simulate_sgd(tensors, bits, 4, 2);
    for_each_rank(4, [&](const Ranks& ranks) {
      const ToyModel model(tensors);
      Trainer engine("sgd", model, sgd(), options, ranks);
      engine.train(0, 2);
      const Bits before = engine.errors();
      engine.run_passes(50);
      if (ranks->rank() == 3) engine.add_gradient(1, make_tensor(Values{NAN}, DType::kFloat32));
      EXPECT_TRUE(engine.step().skipped);
      EXPECT_EQ(engine.loss_scale(), 512);
      EXPECT_EQ(engine.errors(), before);

      engine.backward(60);
      engine.core().grad_reader().norms({0}, 2);
      engine.discard_gradients();
      engine.backward(61);
      engine.core().grad_reader().norms({0}, 2);
      for (std::size_t t = 0; t < model.size(); ++t) engine.core().grads().discard(t);
      EXPECT_TRUE(engine.train(2, kSteps) == expected);
    });
  }
}

TEST(ExchangeBits, ReadsChangeNeitherTheStepNorTheErrors) {
  for (const int bits : {16, 8}) {
    const Bits expected = simulate_sgd(awkward_tensors(), bits, 4, 2);
    for_each_rank(4, [&](const Ranks& ranks) {
      Trainer engine("sgd", ToyModel(awkward_tensors()), sgd(), options_for(bits, 2, 2), ranks);
      for (int step = 0; step < kSteps; ++step) {
        const int mine = engine.run_passes(step);
        const Bits before = engine.errors();
        std::ignore = engine.core().full_gradients(mine);
        if (ranks->rank() == 1) engine.core().grad_reader().gather(0);
        if (ranks->rank() == 2) engine.core().grad_reader().norms({0, 3}, 1);
        EXPECT_EQ(engine.errors(), before);
        engine.step(mine);
      }
      EXPECT_TRUE(bits_of(engine.full_parameters()) == expected);
    });
  }
}

TEST(ExchangeBits, AReadBetweenPassesLosesNothing) {
  for_each_rank(3, [&](const Ranks& ranks) {
    const ToyModel model({{.name = "only", .size = 700, .magnitude = 0}});
    Trainer engine("sgd", model, {{{"lr", 1}}}, options_for(8, 0, 1), ranks);
    constexpr int kPasses = 40;
    for (int pass = 0; pass < kPasses; ++pass) {
      engine.backward(3 * pass + ranks->rank());
      engine.core().grad_reader().norms({0}, 2);
      if (pass % 2 == 1) engine.step();
    }
    Values due(700);
    for (int batch = 0; batch < 3 * kPasses; ++batch) {
      std::ranges::transform(due, values_of(model.gradient(0, batch)), due.begin(),
                             [](double sum, double gradient) { return sum - gradient / 3; });
    }
    // Only the last errors are outstanding. Gradients are below 0.51, so one group sends less than
    // 4 of them, the other two less than 1, and the server less than 6.
    const double outstanding = (4 + 1 + 1 + 6) * 0.52 / 254 / 3;
    EXPECT_THAT(values_of(model.weights()[0]),
                testing::Pointwise(testing::DoubleNear(outstanding), due));
  });
}

TEST(ExchangeBits, TheWarmUpOfACompressedRuleRunsOnTheRoundedMean) {
  constexpr double kBeta = 0.9;
  for (const std::string_view rule : {"onebitadam", "onebitlamb"}) {
    for (const int bits : {16, 8}) {
      for_each_rank(3, [&](const Ranks& ranks) {
        const ToyModel model(awkward_tensors());
        Trainer engine(rule, model, freezing(rule, kSteps), options_for(bits, 0, 1), ranks);
        RoundedExchange exchange(bits, 3, 700);
        Values momentum(700);
        for (int step = 0; step < kSteps; ++step) {
          const int mine = engine.run_passes(step);
          std::ignore = engine.core().full_gradients(mine);
          engine.step(mine);
          const Floats total = exchange(group_sums(model, 0, step, 3, 1));
          for (std::size_t i = 0; i < total.size(); ++i) {
            momentum[i] = kBeta * momentum[i] + (1 - kBeta) * total[i] / kMicroBatches;
          }
        }
        EXPECT_THAT(values_of(engine.core().state_reader().gather(0, "exp_avg")),
                    testing::Pointwise(testing::DoubleNear(1e-7), momentum));
        EXPECT_EQ(engine.errors().empty(), bits == 16);
        engine.train(kSteps, kSteps + 1);
        EXPECT_TRUE(engine.errors().empty()) << "the freeze must free them";
      });
    }
  }
}

TEST(ExchangeBits, ResumesExactlyAfterEveryStep) {
  constexpr int kLength = 6;
  const ToyTensors tensors = awkward_tensors({DType::kBFloat16, DType::kFloat32});
  for (const std::string_view rule : {"lamb", "onebitadam", "zerooneadam"}) {
    SCOPED_TRACE(rule);
    const ScratchFolder folder;
    const auto groups = rule == "lamb" ? sgd() : freezing(rule, 3);
    const Options options = options_for(8, rule == "lamb" ? 3 : 2, 2);
    Options on_disk = options_for(8, 1, 2, rule == "lamb" ? 1024 : 256);
    on_disk.offload = Offload::kDisk;
    on_disk.offload_dir = folder.path();
    for_each_rank(4, [&](const Ranks& ranks) {
      const Bits unbroken =
          Trainer(rule, ToyModel(tensors), groups, options, ranks).train(0, kLength);
      Bits resumed;
      for (int step = 0; step < kLength; ++step) {
        Trainer engine(rule, ToyModel(tensors, step), groups, step % 2 == 0 ? options : on_disk,
                       ranks);
        if (step > 0) engine.load(folder.path() / "run");
        resumed = engine.train(step, step + 1);
        engine.save(folder.path() / "run");
      }
      EXPECT_TRUE(resumed == unbroken);
    });
  }
}

TEST(ExchangeBits, ACheckpointLoadsAtAnyOtherWidthAndRankCount) {
  const ScratchFolder folder;
  const auto all_zero = testing::Each(0U);
  Bits saved;
  for_each_rank(2, [&](const Ranks& ranks) {
    Trainer eight("adam", ToyModel(awkward_tensors()), sgd(), options_for(8, 0, 1), ranks);
    Trainer full("adam", ToyModel(awkward_tensors(), 1), sgd(), options_for(32, 0, 1), ranks);
    const Bits weights = eight.train(0, 2);
    if (ranks->rank() == 0) saved = weights;
    eight.save(folder.path() / "8");
    full.load(folder.path() / "8");
    restore_local_state(full.core(), local_state(eight.core()));
    EXPECT_EQ(bits_of(full.full_parameters()), weights);
    full.save(folder.path() / "32");
    EXPECT_THAT(eight.errors(), testing::Not(all_zero));
    eight.load(folder.path() / "32");
    EXPECT_THAT(eight.errors(), all_zero);
  });
  for_each_rank(3, [&](const Ranks& ranks) {
    Trainer engine("adam", ToyModel(awkward_tensors(), 1), sgd(), options_for(8, 0, 1), ranks);
    engine.load(folder.path() / "8");
    EXPECT_EQ(bits_of(engine.full_parameters()), saved);
    EXPECT_THAT(engine.errors(), testing::Not(all_zero));
  });
}

TEST(ExchangeBits, TheEstimateHasTheEnginesTrafficAndMemory) {
  constexpr std::int64_t kSize = 1 << 13;
  for (const int group_size : {1, 2}) {
    for_each_rank(4, [&](const Ranks& ranks) {
      // The estimate leaves out the norm and the control messages, which no width changes.
      std::optional<std::int64_t> left_out;
      for (const int bits : {32, 16, 8}) {
        const Options options = options_for(bits, group_size == 1 ? 0 : 2, group_size, kSize);
        const Estimate expected =
            estimate({.parameters = kSize, .ranks = 4, .rule = "sgd"}, options);
        Trainer engine("sgd", ToyModel({{.name = "only", .size = kSize}}), {{}}, options, ranks);
        engine.backward(ranks->rank());
        const std::int64_t more = engine.step().bytes_sent - expected.bytes_sent;
        EXPECT_EQ(more, left_out.value_or(more));
        left_out = more;
        EXPECT_EQ(engine.core().memory().state, expected.memory.state);
        EXPECT_EQ(engine.core().memory().gradients, expected.memory.gradients);
      }
    });
  }
}

TEST(ExchangeBits, ThePlanSaysWhatItDoes) {
  for_each_rank(2, [&](const Ranks& ranks) {
    const auto make = [&](int bits, int group_size) {
      return Engine("sgd", ToyModel(awkward_tensors()).parameters(), sgd(),
                    options_for(bits, 2, group_size), ranks);
    };
    EXPECT_THAT(make(32, 1).describe(), testing::Not(HasSubstr("exchange")));
    EXPECT_THAT(make(16, 1).describe(), HasSubstr("This changes the maths"));
    EXPECT_THAT(make(8, 1).describe(), HasSubstr("error feedback. This changes the maths"));
    Engine in_vain = make(8, 2);
    EXPECT_THAT(in_vain.describe(), HasSubstr("exchange_bits=8 has no effect"));
    EXPECT_THAT(in_vain.step().warning, HasSubstr("a smaller shard_group_size"));
    EXPECT_EQ(in_vain.step().warning, "");
    EXPECT_THAT(thrown<InvalidInput>([&] { make(4, 1); }), HasSubstr("must be 32, 16 or 8"));
    EXPECT_THAT(thrown<InvalidInput>([&] { make(8 << ranks->rank(), 1); }),
                HasSubstr("exchange_bits=16"));
  });
}

}  // namespace
}  // namespace shardwise::test
