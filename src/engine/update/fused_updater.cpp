#include "engine/update/fused_updater.h"

#include <algorithm>
#include <map>

#include "engine/update/pass_driver.h"
#include "util/text.h"

namespace shardwise {
namespace {

class FusedUpdater final : public Updater {
 public:
  FusedUpdater(EngineContext& context, const RuleKind& kind)
      : context_(context), kind_(kind), state_(context, StateSpec::in_fp32(kind.state)) {}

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

  void update(const ReducedGradient& gradient, StepReport& report) override {
    const TensorTable& table = context_.table;
    RuleStep step(kind_, settings_, table.size());
    for (std::size_t tensor = 0; tensor < table.size(); ++tensor) {
      if (table[tensor].group == Parameter::kNoGroup) continue;
      StepCounts& counts = state_.counts(tensor);
      ++counts.steps;
      if (gradient.present[tensor]) step.include(tensor, table[tensor].group, counts);
    }

    const auto rule_for = [&](std::size_t tensor) { return step.coefficients(tensor); };
    const auto driver_of = [&](const std::vector<bool>& tensors) {
      return PassDriver(context_, state_, &gradient.sums, tensors, gradient.scale);
    };
    if (std::ranges::count(step.adaptive(), true) > 0) {
      const auto norms = driver_of(step.adaptive()).norms(rule_for);
      for (std::size_t tensor = 0; tensor < table.size(); ++tensor) {
        if (step.adaptive()[tensor]) step.set_norms(tensor, norms[tensor]);
      }
    }
    driver_of(gradient.present).apply_and_all_gather(rule_for);

    for (std::size_t tensor = 0; kind_.layerwise && tensor < table.size(); ++tensor) {
      if (gradient.present[tensor])
        report.trust_ratios[table[tensor].name] = rule_for(tensor).trust;
    }
  }

  void gather_masters(const std::vector<TensorView>& full) override { state_.gather_masters(full); }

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
