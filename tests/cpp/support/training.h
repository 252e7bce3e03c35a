// A whole run of the toy model, on any transport and on the reference.
#pragma once

#include <string>
#include <vector>

#include "support/any_stage_engine.h"
#include "support/reference.h"
#include "support/rule_cases.h"
#include "support/thread_ranks.h"

namespace shardwise::test {

/// Where a run takes place.
struct Placement {
  int ranks = 1;
  Options options;

  [[nodiscard]] std::string text() const;
};

/// Stages 0 to 3 on 1 to 4 ranks, with the default mesh.
std::vector<Placement> default_placements();

/// Several shard groups, at stages 1 to 3.
std::vector<Placement> hybrid_placements();

/// The default and the hybrid ones, each with both reductions.
std::vector<Placement> all_placements();

struct Precision {
  std::string name;
  std::vector<DType> dtypes;
};

/// fp32, bf16, fp16, and last a mix of the three.
const std::vector<Precision>& precisions();

/// What is trained. The rate of group 0 rises from 0 at the first step.
struct Training {
  RuleCase rule;
  ToyTensors tensors = awkward_tensors();
  std::optional<double> clip_norm = {};
  int steps = rule.steps;
  /// Per step, dealt out to the ranks in turn. Most rank counts do not divide the default.
  int micro_batches = 5;
};

struct Outcome {
  std::vector<TensorView> weights;
  std::vector<TensorView> masters;
  std::vector<StepReport> reports;
};

/// Collective. Each rank starts from another seed, and must get rank 0's weights from the engine.
Outcome train(const Training& training, Options options, const Ranks& ranks);

/// On threads. One outcome per rank.
std::vector<Outcome> train(const Training& training, const Placement& placement);

struct Expected {
  Reference reference;
  std::vector<StepReport> reports;
};

Expected train_reference(const Training& training);

}  // namespace shardwise::test
