#include "engine/update/fused_updater.h"

#include <map>

#include "util/lists.h"
#include "util/text.h"

namespace shardwise {

FusedUpdater::FusedUpdater(EngineContext& context, const RuleKind& kind, std::size_t optimizer)
    : context_(context),
      kind_(kind),
      optimizer_(optimizer),
      state_(context, StateSpec::of(kind.state, context.plan.bits.state)) {}

std::vector<std::string> FusedUpdater::check(std::span<const Hyperparameters> groups) const {
  return settings_signature(kind_.name, kind_.resolve(groups));
}

void FusedUpdater::prepare(std::span<const Hyperparameters> groups) {
  settings_ = kind_.resolve(groups);
  const auto in_use = mapped(settings_, [&](const Settings& s) { return kind_.state_in_use(s); });
  const TensorTable& table = context_.table;
  for (const std::size_t tensor : where(own(table.placed()))) {
    state_.require_all(tensor, in_use[table.group_in_optimizer(tensor)]);
  }
}

void FusedUpdater::update(const ReducedGradient& gradient, StepReport& /*report*/) {
  const TensorTable& table = context_.table;
  const auto step = std::make_shared<RuleStep>(kind_, settings_, table.size());
  const std::vector<bool> present = own(gradient.present);
  for (const std::size_t tensor : where(own(std::vector<bool>(table.size(), true)))) {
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
  norms_.reset();
  if (contains(adaptive_, true)) {
    driver_of(gradient, adaptive_)
        .find_trust(rule_for, norms_.emplace(*context_.backend, table.size()));
  }
  const PassDriver driver =
      driver_of(gradient, present).along(find_directions(gradient, present, *step));
  if (context_.plan.defers_update()) return driver.apply_when_needed(rule_for, step);
  driver.apply_and_all_gather(rule_for);
}

void FusedUpdater::read_trust_ratios(StepReport& report) const {
  if (!kind_.layerwise) return;
  const std::vector<LayerNorms> norms = norms_ ? norms_->read() : std::vector<LayerNorms>{};
  for (const std::size_t t : where(updated_)) {
    report.trust_ratios[context_.table[t].name] = adaptive_[t] ? norms[t].trust : 1;
  }
}

std::string FusedUpdater::name() const { return settings_.empty() ? "no optimizer" : kind_.name; }

std::string FusedUpdater::describe() const {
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

UpdaterFactory fused_updater(std::string_view rule) {
  if (rule == Muon::kName) {
    throw InvalidInput("muon needs PyTorch's matrix products, so a C++ program cannot use it");
  }
  return {[name = std::string(rule)](EngineContext& context, std::size_t optimizer) {
    return std::make_unique<FusedUpdater>(context, RuleKind::named(name), optimizer);
  }};
}

}  // namespace shardwise
