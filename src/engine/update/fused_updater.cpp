#include "engine/update/fused_updater.h"

#include <map>

#include "engine/update/pass_driver.h"
#include "engine/update/rule_step.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

class FusedUpdater final : public Updater {
 public:
  FusedUpdater(EngineContext& context, const RuleKind& kind, std::size_t optimizer)
      : context_(context),
        kind_(kind),
        optimizer_(optimizer),
        state_(context, StateSpec::of(kind.state, context.plan.bits.state)) {}

  [[nodiscard]] std::vector<std::string> check(
      std::span<const Hyperparameters> groups) const override {
    return settings_signature(kind_.name, kind_.resolve(groups));
  }

  void prepare(std::span<const Hyperparameters> groups) override {
    settings_ = kind_.resolve(groups);
    const auto in_use = mapped(settings_, [&](const Settings& s) { return kind_.state_in_use(s); });
    const TensorTable& table = context_.table;
    for (const std::size_t tensor : where(table.of_optimizer(optimizer_, table.placed()))) {
      state_.require_all(tensor, in_use[table.group_in_optimizer(tensor)]);
    }
  }

  void update(const ReducedGradient& gradient, StepReport& /*report*/) override {
    const TensorTable& table = context_.table;
    const auto step = std::make_shared<RuleStep>(kind_, settings_, table.size());
    const std::vector<bool> present = table.of_optimizer(optimizer_, gradient.present);
    const std::vector<bool> all(table.size(), true);
    for (const std::size_t tensor : where(table.of_optimizer(optimizer_, all))) {
      StepCounts& counts = state_.counts(tensor);
      ++counts.steps;
      if (present[tensor]) step->include(tensor, table.group_in_optimizer(tensor), counts);
    }

    updated_ = present;
    adaptive_ = step->adaptive();
    const auto rule_for = [&](std::size_t tensor) {
      return PassDriver::PlainRule{step->rule(tensor),
                                   adaptive_[tensor] ? norms_->at(tensor) : nullptr};
    };
    const auto driver_of = [&](const std::vector<bool>& tensors) {
      return PassDriver(context_, state_, &gradient.sums, tensors, gradient.scale);
    };
    norms_.reset();
    if (contains(adaptive_, true)) {
      driver_of(adaptive_).find_trust(rule_for, norms_.emplace(*context_.backend, table.size()));
    }
    if (context_.plan.defers_update()) return driver_of(present).apply_when_needed(rule_for, step);
    driver_of(present).apply_and_all_gather(rule_for);
  }

  void read_trust_ratios(StepReport& report) const override {
    if (!kind_.layerwise) return;
    const std::vector<LayerNorms> norms = norms_ ? norms_->read() : std::vector<LayerNorms>{};
    for (const std::size_t t : where(updated_)) {
      report.trust_ratios[context_.table[t].name] = adaptive_[t] ? norms[t].trust : 1;
    }
  }

  void gather_masters(const std::vector<TensorView>& full) override { state_.gather_masters(full); }

  OptimizerState& state() override { return state_; }
  [[nodiscard]] std::string name() const override {
    return settings_.empty() ? "no optimizer" : kind_.name;
  }

  [[nodiscard]] std::string describe() const override {
    if (settings_.empty()) return name();
    std::map<std::string, std::vector<std::size_t>> groups_with;
    for (std::size_t group = 0; group < settings_.size(); ++group) {
      groups_with[kind_.describe(settings_[group])].push_back(group);
    }
    if (groups_with.size() == 1) return groups_with.begin()->first;
    const auto line = [](const auto& entry) {
      return listed("group", entry.second) + ": " + entry.first;
    };
    return join(mapped(groups_with, line), "\n");
  }

 private:
  EngineContext& context_;
  const RuleKind& kind_;
  std::size_t optimizer_;
  std::vector<Settings> settings_;
  ShardedState state_;
  /// These are of the latest update. Only the tensors that were `adaptive_` have norms.
  std::vector<bool> updated_;
  std::vector<bool> adaptive_;
  std::optional<DeviceArray<LayerNorms>> norms_;
};

}  // namespace

UpdaterFactory fused_updater(std::string_view rule) {
  return {[name = std::string(rule)](EngineContext& context, std::size_t optimizer) {
    return std::make_unique<FusedUpdater>(context, RuleKind::named(name), optimizer);
  }};
}

}  // namespace shardwise
