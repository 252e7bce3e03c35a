#include "rules/registry.h"

#include "shardwise/error.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

template <class R>
concept InLookahead = requires {
  R::kPrefix;
};

template <Rule R>
std::string name_of() {
  if constexpr (InLookahead<R>) return concat(R::kPrefix, R::kName);
  return std::string(R::kName);
}

template <Rule R>
AnyRule make(const Settings& s, const StepCounts& counts) {
  if constexpr (std::is_same_v<R, Muon>) {
    if (!s.flag("use_muon")) return make<AdamW>(Muon::adamw_settings(s), counts);
  }
  return AnyRule(std::in_place_type<R>, s, counts);
}

template <Rule R>
RuleKind kind_of() {
  static_assert(R::kState.size() <= kMaxState);
  return {
      .name = name_of<R>(),
      .settings = R::kSettings,
      .state = {R::kState.begin(), R::kState.end()},
      .layerwise = LayerwiseRule<R>,
      .describe = &R::describe,
      .make = &make<R>,
  };
}

template <class... Rules>
std::vector<RuleKind> kinds_of(std::type_identity<std::variant<Rules...>> /*registry*/) {
  return {kind_of<Rules>()...};
}

}  // namespace

const RuleKind& RuleKind::named(std::string_view name) {
  static const std::vector<RuleKind> kinds = kinds_of(std::type_identity<AnyRule>());
  const auto found = std::ranges::find(kinds, name, &RuleKind::name);
  if (found != kinds.end()) return *found;
  throw InvalidInput(
      concat("there is no rule '", name, "'; there are ", join(mapped(kinds, &RuleKind::name))));
}

std::vector<Settings> RuleKind::resolve(std::span<const Hyperparameters> groups) const {
  // Making the rule lets it refuse settings that contradict each other.
  return resolve_groups(name, settings, groups,
                        [&](const Settings& s) { make(s, {.updates = 1}); });
}

StateMask RuleKind::state_in_use(const Settings& resolved) const {
  return std::visit([](const auto& rule) { return rule.state_in_use(); },
                    make(resolved, {.updates = 1}));
}

bool adapts(const AnyRule& rule) {
  return std::visit(
      []<class R>(const R& known) {
        if constexpr (LayerwiseRule<R>) return known.adapts();
        return false;
      },
      rule);
}

bool syncs(const AnyRule& rule) {
  return std::visit(
      []<class R>(const R& known) {
        if constexpr (InLookahead<R>) return known.syncs();
        return false;
      },
      rule);
}

}  // namespace shardwise
