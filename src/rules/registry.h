#pragma once

#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "rules/optimizers/adagrad.h"
#include "rules/optimizers/adam.h"
#include "rules/optimizers/clamped_lamb.h"
#include "rules/optimizers/lamb.h"
#include "rules/optimizers/lars.h"
#include "rules/optimizers/lion.h"
#include "rules/optimizers/lookahead.h"
#include "rules/optimizers/muon.h"
#include "rules/optimizers/radam.h"
#include "rules/optimizers/ralamb.h"
#include "rules/optimizers/sgd.h"

namespace shardwise {

template <Rule... Rules>
using WithLookaheadAndMuon = std::variant<Rules..., Lookahead<Rules>..., Muon>;

/// This lists every built-in rule. Names, kernels and bindings all follow from it.
using AnyRule =
    WithLookaheadAndMuon<Adam, AdamW, Sgd, Adagrad, Lion, Lamb, Lars, RAdam, Ralamb, ClampedLamb>;

/// This describes a rule before it has settings.
struct RuleKind {
  std::string name;
  std::span<const Setting> settings;
  std::vector<std::string> state;
  bool layerwise = false;
  std::string (*describe)(const Settings&) = nullptr;
  AnyRule (*make)(const Settings&, const StepCounts&) = nullptr;

  /// Throws InvalidInput, with the known names, if there is none by that name.
  static const RuleKind& named(std::string_view name);

  /// Throws InvalidInput, naming the group at fault, unless the rule can run with these settings.
  [[nodiscard]] std::vector<Settings> resolve(std::span<const Hyperparameters> groups) const;

  [[nodiscard]] StateMask state_in_use(const Settings& resolved) const;
};

/// Returns whether this update needs its tensor's norms.
bool adapts(const AnyRule& rule);

/// Returns whether this update synchronises slow weights.
bool syncs(const AnyRule& rule);

}  // namespace shardwise
