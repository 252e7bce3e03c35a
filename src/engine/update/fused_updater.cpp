#include "engine/update/fused_updater.h"

#include <map>

#include "engine/context/bucket_all_gather.h"
#include "engine/update/rule_step.h"
#include "engine/state/sharded_state.h"
#include "util/text.h"

namespace shardwise {
namespace {

class FusedUpdater final : public Updater {
 public:
  FusedUpdater(EngineContext& context, const RuleKind& kind)
      : context_(context), kind_(kind), state_(context, kind.state) {}

  [[nodiscard]] std::vector<std::string> check(
      std::span<const Hyperparameters> groups) const override {
    return settings_signature(kind_.name, kind_.resolve(groups));
  }

  void prepare(std::span<const Hyperparameters> groups) override {
    settings_ = kind_.resolve(groups);
    std::vector<StateMask> in_use;
    for (const Settings& group : settings_) in_use.push_back(kind_.state_in_use(group));
    const TensorTable& table = context_.table;
    for (std::size_t tensor = 0; tensor < table.size(); ++tensor) {
      if (table.is_placed(tensor)) state_.require_all(tensor, in_use[table[tensor].group]);
    }
  }

  void update(const CheckedGradient& gradient, StepReport& report) override {
    const TensorTable& table = context_.table;
    RuleStep step(kind_, settings_, table.size(), gradient.scale);
    for (std::size_t tensor = 0; tensor < table.size(); ++tensor) {
      if (table[tensor].group == Parameter::kNoGroup) continue;
      StepCounts& counts = state_.counts(tensor);
      ++counts.steps;
      if (gradient.present[tensor]) step.include(tensor, table[tensor].group, counts);
    }

    const auto for_each_bucket = [&](Phase phase, const auto& work) {
      state_.for_each_bucket(step.use(phase), [&](std::size_t bucket, const auto& arrays) {
        work(bucket, state_.spans(bucket, arrays, &gradient.sums, gradient.present));
      });
    };
    if (step.adapts()) {
      for_each_bucket(Phase::kMeasure, [&](std::size_t /*bucket*/, std::vector<UpdateSpan> spans) {
        step.measure(*context_.backend, std::move(spans));
      });
      step.exchange_norms(*context_.shard_group);
    }

    BucketAllGather all_gather(context_, table.weights(gradient.present));
    for_each_bucket(Phase::kApply, [&](std::size_t bucket, std::vector<UpdateSpan> spans) {
      step.apply(*context_.backend, std::move(spans));
      all_gather.publish(bucket);
    });
    all_gather.finish();

    for (std::size_t tensor = 0; kind_.layerwise && tensor < table.size(); ++tensor) {
      if (gradient.present[tensor]) report.trust_ratios[table[tensor].name] = step.trust(tensor);
    }
  }

  void gather_masters(const std::vector<TensorView>& full) override {
    state_.gather_masters(full);
  }

  OptimizerState& state() override { return state_; }
  [[nodiscard]] std::string name() const override { return kind_.name; }

  [[nodiscard]] std::string describe() const override {
    std::map<std::string, std::vector<std::size_t>> groups_with;
    for (std::size_t group = 0; group < settings_.size(); ++group) {
      groups_with[kind_.describe(settings_[group])].push_back(group);
    }
    if (groups_with.size() == 1) return groups_with.begin()->first;
    std::vector<std::string> parts;
    parts.reserve(groups_with.size());
    for (const auto& [text, groups] : groups_with) {
      parts.push_back(concat(groups.size() == 1 ? "group " : "groups ", join(groups), ": ", text));
    }
    return join(parts, "\n");
  }

 private:
  EngineContext& context_;
  const RuleKind& kind_;
  std::vector<Settings> settings_;
  ShardedState state_;
};

}  // namespace

UpdaterFactory fused_updater(std::string_view rule) {
  return [name = std::string(rule)](EngineContext& context) {
    return std::make_unique<FusedUpdater>(context, RuleKind::named(name));
  };
}

}  // namespace shardwise
