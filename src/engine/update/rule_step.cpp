#include "engine/update/rule_step.h"

namespace shardwise {

void RuleStep::include(std::size_t tensor, std::size_t group, StepCounts& counts) {
  auto found = prepared_.find({group, counts});
  if (found == prepared_.end()) {
    StepCounts after = counts;
    // Momentum that is switched on late must still see its first step as the first.
    if (kind_.state_in_use(groups_[group]).any()) ++after.updates;
    Prepared fresh{kind_.make(groups_[group], after), after};
    if (syncs(fresh.rule)) ++fresh.after.syncs;
    found = prepared_.emplace(std::pair(group, counts), fresh).first;
  }
  counts = found->second.after;
  rules_[tensor] = &found->second.rule;
  adaptive_[tensor] = adapts(found->second.rule);
}

}  // namespace shardwise
