#pragma once

#include <algorithm>

#include "rules/base/steps.h"

namespace shardwise {

template <class T, std::size_t kFirst, std::size_t kSecond>
constexpr auto joined(const std::array<T, kFirst>& first, const std::array<T, kSecond>& second) {
  std::array<T, kFirst + kSecond> both{};
  std::copy(second.begin(), second.end(), std::copy(first.begin(), first.end(), both.begin()));
  return both;
}

/// Every k-th step, in the same pass, pulls the weights back towards slow weights. These are taken
/// from the weights at the first such step, which therefore changes nothing.
template <Rule Inner>
class Lookahead : public Inner {
 public:
  static constexpr std::string_view kPrefix = "lookahead+";
  static constexpr auto kSettings =
      joined(Inner::kSettings, std::to_array<Setting>({
                                   {"lookahead_alpha", 0.5, Domain::kUpToOne},
                                   {"lookahead_k", 6, Domain::kCount},
                               }));
  static constexpr auto kState = joined(Inner::kState, std::array{"lookahead_slow"});

  static std::string describe(const Settings& s) {
    return "Lookahead around " + Inner::describe(s);
  }

  Lookahead(const Settings& s, const StepCounts& counts)
      : Inner(s, counts),
        alpha_(s.single("lookahead_alpha")),
        syncs_(counts.steps % static_cast<std::int64_t>(s["lookahead_k"]) == 0),
        has_slow_(counts.syncs > 0) {}

  [[nodiscard]] StateMask state_in_use() const { return Inner::state_in_use().set(kSlow); }
  [[nodiscard]] bool syncs() const { return syncs_; }

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    Inner::apply(e);
    if (!syncs_) return;
    if (has_slow_) e.set_weight(e.state(kSlow) + alpha_ * (e.weight() - e.state(kSlow)));
    e.set_state(kSlow, e.weight());
  }

 private:
  static constexpr std::size_t kSlow = Inner::kState.size();

  float alpha_;
  bool syncs_;
  bool has_slow_;
};

}  // namespace shardwise
