// What the 1-bit allreduce drops in one step, it delivers in a later one.
#include <gtest/gtest.h>

#include "api/built_in.h"
#include "checkpoint/local_state.h"
#include "engine/core.h"
#include "support/numbers.h"
#include "support/thread_ranks.h"
#include "util/text.h"

namespace shardwise::test {
namespace {

constexpr int kWarmUp = 2;

struct Case {
  std::uint64_t seed = 0;
  std::string rule;
  int workers = 2;
  int group_size = 1;
  int steps = 0;
  std::int64_t bucket_size = 0;
  std::vector<std::int64_t> sizes;

  explicit Case(std::uint64_t from) : seed(from) {
    Random random{seed};
    rule = random.pick({"onebitadam", "onebitlamb"});
    workers = random.between(2, 5);
    group_size = random.between(1, 2);
    steps = kWarmUp + random.between(1, 12);
    bucket_size = random.pick({1, 2000, 100'000});
    for (int left = random.between(1, 4); left > 0; --left) {
      sizes.push_back(random.between(1, random.pick({9, 300, 3000})));
    }
  }

  [[nodiscard]] int ranks() const { return workers * group_size; }

  [[nodiscard]] TensorView gradient(std::uint64_t step, std::uint64_t rank, std::size_t t) const {
    Random random{seed, step, rank, t};
    Values values(sizes[t]);
    for (double& value : values) value = random.uniform();
    // A variance so large that the bound on the momentum never binds.
    if (step <= kWarmUp) std::ranges::fill(values, 10);
    return make_tensor(values, DType::kFloat32, 0);
  }
};

void add_runs(Values& total, const TensorState& state, const char* array, double factor) {
  for (const auto& [begin, run] : state.arrays.at(array)) {
    const Values values = values_of(run);
    for (std::size_t i = 0; i < values.size(); ++i) total[begin + i] += factor * values[i];
  }
}

/// By tensor, this rank's share of: results + mean worker error + server error - mean inputs.
/// With beta1 = 0, a worker's input is its gradient and the result is the momentum.
std::vector<Values> balance(const Case& c, const Ranks& ranks) {
  std::vector<Parameter> parameters;
  std::vector<Values> totals;
  for (const std::int64_t size : c.sizes) {
    parameters.push_back(
        {concat("w", totals.size()), {size}, make_tensor(Values(size, 1), DType::kFloat32, 0)});
    totals.emplace_back(size);
  }
  const Options options{
      .shard_group_size = c.group_size, .bucket_size = c.bucket_size, .threads = 1};
  EngineCore engine(built_in_updater(c.rule), parameters,
                    {{{"beta1", 0}, {"freeze_step", kWarmUp}}}, options, ranks);

  for (int step = 1; step <= c.steps; ++step) {
    for (std::size_t t = 0; t < totals.size(); ++t)
      engine.grads().add(t, {c.gradient(step, ranks->rank(), t)});
    EXPECT_EQ(engine.step(1).phase, step > kWarmUp ? "compressed" : "exact");
    if (step <= kWarmUp) continue;
    const LocalState state = local_state(engine);
    for (std::size_t t = 0; t < totals.size(); ++t) {
      const Values input = values_of(c.gradient(step, ranks->rank(), t));
      for (std::size_t i = 0; i < input.size(); ++i) totals[t][i] -= input[i] / c.ranks();
      const TensorState& held = state.tensors.at(parameters[t].name);
      add_runs(totals[t], held, "exp_avg", 1.0 / c.workers);
      if (step < c.steps) continue;
      // LAMB's errors are of its scaled messages.
      const auto scaling = state.scalars.find("scaling/" + parameters[t].name);
      const double unit = scaling == state.scalars.end() ? 1 : 1 / scaling->second[0];
      add_runs(totals[t], held, "worker_error", unit / c.workers);
      add_runs(totals[t], held, "server_error", unit);
    }
  }
  return totals;
}

TEST(ErrorFeedback, ResultsAndErrorsAddUpToTheInputs) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    const Case c(seed);
    SCOPED_TRACE(concat("seed ", seed, ": ", c.rule, ", ", c.workers, " x ", c.group_size));
    const auto shares = run_on_ranks(c.ranks(), [&](const Ranks& r) { return balance(c, r); });
    for (std::size_t t = 0; t < c.sizes.size(); ++t) {
      for (std::int64_t i = 0; i < c.sizes[t]; ++i) {
        double total = 0;
        for (const std::vector<Values>& share : shares) total += share[t][i];
        ASSERT_NEAR(total, 0, 1e-5) << "element " << i << " of tensor " << t;
      }
    }
  }
}

}  // namespace
}  // namespace shardwise::test
