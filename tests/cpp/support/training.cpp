#include "support/training.h"

#include "util/text.h"

namespace shardwise::test {
namespace {

/// Smaller than the toy model's largest tensors.
constexpr std::int64_t kSmallBucket = 256;

Placement placement(int ranks, int stage, std::optional<int> shard_group_size = {}) {
  return {ranks,
          {.stage = stage,
           .shard_group_size = shard_group_size,
           .bucket_size = kSmallBucket,
           .threads = 1}};
}

double rate_at(int step, const Training& training) {
  return training.rule.settings.at("lr") * step / (training.steps - 1);
}

}  // namespace

std::string Placement::text() const {
  std::string text = concat("stage ", options.stage, " on ", ranks, " ranks");
  if (options.shard_group_size) text += concat(" in groups of ", *options.shard_group_size);
  if (options.reduction == Reduction::kNative) text += ", native";
  if (options.bucket_size) text += concat(", buckets of ", *options.bucket_size);
  if (options.overlap_step) text += ", overlapped";
  if (options.reshard_after != ReshardAfter::kForward) text += ", resharded late";
  if (options.threads) text += concat(", ", *options.threads, " threads");
  return text;
}

std::vector<Placement> default_placements() {
  std::vector<Placement> placements;
  for (int ranks = 1; ranks <= 4; ++ranks) {
    for (int stage = 0; stage <= 3; ++stage) placements.push_back(placement(ranks, stage));
  }
  return placements;
}

std::vector<Placement> hybrid_placements() {
  return {placement(4, 1, 2), placement(4, 2, 2), placement(3, 2, 1), placement(6, 2, 2),
          placement(4, 3, 2)};
}

std::vector<Placement> all_placements() {
  std::vector<Placement> placements;
  for (const std::vector<Placement>& kind : {default_placements(), hybrid_placements()}) {
    for (Placement one : kind) {
      for (const Reduction reduction : {Reduction::kOrdered, Reduction::kNative}) {
        one.options.reduction = reduction;
        placements.push_back(one);
      }
    }
  }
  return placements;
}

const std::vector<Precision>& precisions() {
  static const std::vector<Precision> all = {
      {"fp32", {DType::kFloat32}},
      {"bf16", {DType::kBFloat16}},
      {"fp16", {DType::kFloat16}},
      {"mixed", {DType::kBFloat16, DType::kFloat32, DType::kFloat32, DType::kFloat16}},
  };
  return all;
}

Outcome train(const Training& training, Options options, const Ranks& ranks) {
  const ToyModel model(training.tensors, ranks->rank());
  options.clip_norm = training.clip_norm;
  AnyStageEngine engine(training.rule.rule, model, training.rule.groups(), options, ranks);
  std::vector<StepReport> reports;
  for (int step = 0; step < training.steps; ++step) {
    int mine = 0;
    for (int turn = ranks->rank(); turn < training.micro_batches; turn += ranks->size(), ++mine) {
      engine.backward(step * training.micro_batches + turn);
    }
    engine.set(0, "lr", rate_at(step, training));
    reports.push_back(engine.step(mine));
  }
  return {model.weights(), engine.full_parameters(), reports};
}

std::vector<Outcome> train(const Training& training, const Placement& placement) {
  return run_on_ranks(placement.ranks, [&](const Ranks& ranks) {
    return train(training, placement.options, ranks);
  });
}

Expected train_reference(const Training& training) {
  Reference reference(training.rule.rule, ToyModel(training.tensors), training.rule.groups(),
                      training.clip_norm);
  std::vector<StepReport> reports;
  for (int step = 0; step < training.steps; ++step) {
    for (int turn = 0; turn < training.micro_batches; ++turn) {
      reference.backward(step * training.micro_batches + turn);
    }
    reference.set(0, "lr", rate_at(step, training));
    reports.push_back(reference.step(training.micro_batches));
  }
  return {reference, reports};
}

}  // namespace shardwise::test
