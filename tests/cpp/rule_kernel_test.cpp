// Every rule's fused kernels, without an engine around them.
#include <gtest/gtest.h>

#include <cmath>

#include "backend/backend.h"
#include "layout/block.h"
#include "support/reference.h"
#include "support/rule_cases.h"
#include "support/simd_targets.h"
#include "util/text.h"

namespace shardwise::test {
namespace {

constexpr int kSteps = 6;  // RAdam adapts from here on.
constexpr float kGradientScale = 0.3F;

struct Problem {
  DType dtype;
  Values start;
  std::vector<Values> gradients;

  Problem(DType weight_dtype, std::int64_t size) : dtype(weight_dtype) {
    Random random{1};
    start = values_of(make_tensor(random_values(random, size), dtype));
    for (int step = 0; step < kSteps; ++step) gradients.push_back(random_values(random, size));
  }
};

/// The rule for each step.
std::vector<AnyRule> rules_of(const RuleCase& rule) {
  const RuleKind& kind = RuleKind::named(rule.rule);
  const Settings settings = kind.resolve({&rule.settings, 1}).front();
  std::vector<AnyRule> rules;
  for (StepCounts counts; counts.steps < kSteps;) {
    counts.updates = ++counts.steps;
    if (syncs(rules.emplace_back(kind.make(settings, counts)))) ++counts.syncs;
  }
  return rules;
}

/// Returns the weight, its master (which for fp32 is the weight again), and the state.
std::vector<TensorView> solve(const Problem& problem, const std::vector<AnyRule>& rules,
                              int misalignment = 0, int threads = 1) {
  const auto backend = make_cpu_backend(threads);
  std::vector<TensorView> arrays = {make_tensor(problem.start, problem.dtype, misalignment)};
  const auto add_array = [&] {
    arrays.push_back(make_tensor(Values(problem.start.size()), DType::kFloat32, misalignment));
    return static_cast<float*>(arrays.back().data);
  };
  UpdateSpan span{.weight = arrays[0], .gradient = {}, .gradient_scale = kGradientScale};
  if (problem.dtype == DType::kFloat32) {
    arrays.push_back(span.weight);
  } else {
    span.master = add_array();
  }
  for (float*& state : span.state) state = add_array();

  for (int step = 0; step < kSteps; ++step) {
    span.gradient = make_tensor(problem.gradients[step], DType::kFloat32, misalignment);
    span.rule = &rules[step];
    LayerNorms norms;
    span.norms = adapts(rules[step]) ? &norms : nullptr;
    if (adapts(rules[step])) {
      backend->measure({&span, 1});
      backend->find_trust({&span, 1});
    }
    backend->apply({&span, 1});
  }
  return arrays;
}

Values solve_in_fp64(const Problem& problem, const RuleCase& rule) {
  ReferenceTensor tensor{problem.start};
  for (Values gradient : problem.gradients) {
    for (double& value : gradient) value *= kGradientScale;
    reference_update(rule.rule, rule.settings, gradient, tensor);
  }
  return tensor.weight;
}

class RuleKernel : public testing::TestWithParam<RuleCase> {};

TEST_P(RuleKernel, MatchesFp64WithTheSameBitsEverywhere) {
  const std::vector<AnyRule> rules = rules_of(GetParam());
  const std::vector<Extent> extents = awkward_extents();
  for (const DType dtype : kFloatingTypes) {
    // One measure for all lengths, since a lone element may hardly move.
    std::vector<Values> actual;
    std::vector<Values> expected;
    std::vector<Values> start;
    std::vector<Problem> problems;
    std::vector<Bits> aligned;
    for (const Extent& extent : extents) {
      const Problem& problem = problems.emplace_back(dtype, extent.size);
      const std::vector<TensorView> arrays = solve(problem, rules);
      aligned.push_back(bits_of(arrays));
      actual.push_back(values_of(arrays[1]));
      expected.push_back(solve_in_fp64(problem, GetParam()));
      start.push_back(problem.start);
      ASSERT_EQ(bits_of(arrays[0]), bits_of(make_tensor(actual.back(), dtype)));
    }
    EXPECT_LE(relative_error(actual, expected, start), kTolerance) << dtype_name(dtype);

    for_each_simd_target([&](const std::string& target) {
      for (std::size_t i = 0; i < extents.size(); ++i) {
        const auto [size, misalignment] = extents[i];
        ASSERT_EQ(bits_of(solve(problems[i], rules, misalignment)), aligned[i])
            << concat(target, ", ", size, " ", dtype_name(dtype), " elements at ", misalignment);
      }
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, RuleKernel, testing::ValuesIn(rule_cases()),
                         [](const auto& rule) { return rule.param.name; });

TEST(RuleKernels, GiveTheSameBitsOnAnyThreadCount) {
  const Problem problem(DType::kBFloat16, 1100 * kBlock + 5);
  for (const RuleCase& rule : plain_rule_cases()) {
    const std::vector<AnyRule> rules = rules_of(rule);
    EXPECT_EQ(bits_of(solve(problem, rules, 0, 3)), bits_of(solve(problem, rules))) << rule.name;
  }
}

TEST(RuleKernels, LeaveAWeightAloneWhoseGradientIsZero) {
  Problem problem(DType::kFloat32, 21);
  problem.gradients.assign(kSteps, Values(21));
  for (RuleCase rule : plain_rule_cases()) {
    rule.settings["weight_decay"] = 0;
    for_each_simd_target([&](const std::string& target) {
      EXPECT_EQ(values_of(solve(problem, rules_of(rule))[0]), problem.start)
          << rule.name << " on " << target;
    });
  }
}

}  // namespace
}  // namespace shardwise::test
