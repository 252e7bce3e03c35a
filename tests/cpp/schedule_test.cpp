// Ranks that differ in graph, in the order of their gradients and in their number of backward
// passes still match one process. The schedules are random; a failure names its seed.
#include <gtest/gtest.h>

#include "support/devices.h"
#include "support/training.h"
#include "util/text.h"

namespace shardwise::test {
namespace {

constexpr int kSteps = 5;

struct Delivery {
  std::size_t tensor = 0;
  std::int64_t micro_batch = 0;
};

struct Pass {
  bool sync = true;
  std::vector<std::size_t> announced = {};
  std::vector<Delivery> deliveries = {};
  /// If not, the next pass or the step has to end it.
  bool finished = true;
};

/// What one rank does for one step.
struct Turn {
  std::vector<Pass> discarded;
  std::vector<Pass> kept;
};

struct Schedule {
  RuleCase rule;
  ToyTensors tensors;
  Placement placement;
  /// By step, then by rank.
  std::vector<std::vector<Turn>> turns;
};

template <class Value>
Value any_of(Random& random, const std::vector<Value>& values) {
  return values[random.between<std::size_t>(0, values.size() - 1)];
}

/// Any tensors in any order, some of them twice. Frozen ones join in from the second step on.
Pass random_pass(Random& random, const ToyTensors& tensors, int step) {
  Pass pass{.sync = !random.one_in(3), .finished = !random.one_in(5)};
  const int sparseness = random.pick({1, 2, 6});
  for (std::size_t tensor = tensors.size(); tensor-- > 0;) {
    const bool frozen = !tensors[tensor].trainable;
    if (frozen && (step == 0 || !random.one_in(3))) continue;
    if (frozen && random.one_in(2)) pass.announced.push_back(tensor);
    if (!random.one_in(sparseness)) continue;
    for (int uses = random.one_in(10) ? 2 : 1; uses > 0; --uses) {
      pass.deliveries.push_back({tensor, random.between(0, 1 << 30)});
    }
  }
  if (random.one_in(2)) random.shuffle(pass.deliveries);
  return pass;
}

/// Ranks must have sent equally many rounds when they discard, and such a pass is exactly one.
Pass single_round_pass(Random& random, const ToyTensors& tensors, bool sync) {
  Pass pass{.sync = sync};
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    if (tensor == 0 || (tensors[tensor].trainable && random.one_in(2))) {
      pass.deliveries.push_back({tensor, random.between(0, 1 << 30)});
    }
  }
  random.shuffle(pass.deliveries);
  return pass;
}

std::vector<Turn> random_turns(Random& random, const Schedule& schedule, int step) {
  std::vector<Turn> turns(schedule.placement.ranks);
  for (int left = random.pick({0, 0, 1, 2}); left > 0; --left) {
    const bool sync = random.one_in(2);
    for (Turn& turn : turns) {
      turn.discarded.push_back(single_round_pass(random, schedule.tensors, sync));
    }
  }
  for (Turn& turn : turns) {
    for (int left = random.between(0, 3); left > 0; --left) {
      turn.kept.push_back(random_pass(random, schedule.tensors, step));
    }
  }
  // Somebody must have a micro-batch.
  turns[random.between<std::size_t>(0, turns.size() - 1)].kept.push_back(
      random_pass(random, schedule.tensors, step));
  return turns;
}

Schedule random_schedule(std::uint64_t seed) {
  Random random{seed};
  Schedule schedule{any_of(random, rule_cases()),
                    awkward_tensors(any_of(random, precisions()).dtypes),
                    any_of(random, all_placements()),
                    {}};
  for (ToyTensor& tensor : std::span(schedule.tensors).subspan(1)) {
    tensor.trainable = !random.one_in(4);
  }
  schedule.placement.options.bucket_size = random.pick<std::int64_t>({1, 600, 1 << 22});
  if (random.one_in(2)) schedule.placement.options.clip_norm = 2;
  for (int step = 0; step < kSteps; ++step) {
    schedule.turns.push_back(random_turns(random, schedule, step));
  }
  return schedule;
}

void play(const Pass& pass, const ToyModel& model, Engine& engine) {
  engine.set_sync(pass.sync);
  for (const std::size_t tensor : pass.announced) engine.unfreeze(tensor);
  std::vector<TensorView> gradients;
  for (const auto& [tensor, micro_batch] : pass.deliveries) {
    gradients.push_back(model.gradient(tensor, micro_batch, engine.loss_scale()));
    engine.add_gradient(tensor, gradients.back());
  }
  if (!pass.finished) return;
  engine.finish_backward();
  // The memory is the caller's again.
  for (const TensorView& gradient : gradients) {
    overwrite(gradient, std::vector(gradient.bytes(), std::byte{0xFF}));  // NaN in every dtype.
  }
}

Outcome play(const Schedule& schedule, const Ranks& ranks) {
  const ToyModel model(schedule.tensors, ranks->rank());
  AnyStageEngine engine(schedule.rule.rule, model, schedule.rule.groups(),
                        schedule.placement.options, ranks);
  std::vector<StepReport> reports;
  for (const std::vector<Turn>& turns : schedule.turns) {
    const Turn& turn = turns[ranks->rank()];
    for (const Pass& pass : turn.discarded) play(pass, model, engine);
    if (!turn.discarded.empty()) engine.discard_gradients();
    for (const Pass& pass : turn.kept) play(pass, model, engine);
    reports.push_back(engine.step(std::ssize(turn.kept)));
  }
  return {model.weights(), engine.full_parameters(), reports};
}

Expected play_reference(const Schedule& schedule) {
  const ToyModel model(schedule.tensors);
  Reference reference(schedule.rule.rule, model, schedule.rule.groups(),
                      schedule.placement.options.clip_norm);
  std::vector<StepReport> reports;
  for (const std::vector<Turn>& turns : schedule.turns) {
    std::int64_t micro_batches = 0;
    for (const Turn& turn : turns) {
      micro_batches += std::ssize(turn.kept);
      for (const Pass& pass : turn.kept) {
        for (const auto& [tensor, micro_batch] : pass.deliveries) {
          reference.add_gradient(tensor, model.gradient(tensor, micro_batch));
        }
      }
    }
    reports.push_back(reference.step(micro_batches));
  }
  return {reference, reports};
}

TEST(RandomSchedules, MatchOneProcess) {
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    const Schedule schedule = random_schedule(seed);
    SCOPED_TRACE(concat("seed ", seed, ": ", schedule.rule.name, ", ", schedule.placement.text()));
    std::vector<Outcome> outcomes;
    ASSERT_NO_THROW(outcomes = run_on_ranks(schedule.placement.ranks, [&](const Ranks& ranks) {
                      return play(schedule, ranks);
                    }));
    const Expected expected = play_reference(schedule);
    for (const Outcome& outcome : outcomes) {
      for (int step = 0; step < kSteps; ++step) {
        const double norm = expected.reports[step].grad_norm;
        ASSERT_NEAR(outcome.reports[step].grad_norm, norm, 1e-6 * norm) << "step " << step;
      }
      ASSERT_LE(expected.reference.error_of(outcome.masters), kTolerance);
      ASSERT_EQ(bits_of(outcome.weights), bits_of(outcomes.front().weights));
    }
  }
}

}  // namespace
}  // namespace shardwise::test
