#include "engine/state/list_state.h"

#include <algorithm>
#include <stdexcept>

#include "util/lists.h"

namespace shardwise {

std::vector<std::string_view> ListState::array_names() const {
  std::vector<std::string_view> names;
  for (const OptimizerState* member : members_) {
    std::ranges::copy_if(member->array_names(), std::back_inserter(names),
                         [&](std::string_view name) { return !contains(names, name); });
  }
  return names;
}

std::vector<Segment> ListState::held(std::string_view array) const {
  std::vector<Segment> segments;
  for (const OptimizerState* member : members_) {
    if (!contains(member->array_names(), array)) continue;
    std::ranges::copy_if(member->held(array), std::back_inserter(segments),
                         [&](const Segment& s) { return &of(s.tensor) == member; });
  }
  return segments;
}

Cut ListState::cut_of(std::string_view /*array*/) const {
  throw std::logic_error("each member of a list cuts its own arrays");
}

void ListState::grow() {
  for (OptimizerState* member : members_) member->grow();
}

bool ListState::is_replicated() const {
  return std::ranges::all_of(members_, &OptimizerState::is_replicated);
}

void ListState::visit(Access access, const StateVisitor& visitor) {
  for (OptimizerState* member : members_) member->visit(access, visitor);
}

std::vector<StatePiece> ListState::pieces() const {
  std::vector<StatePiece> all;
  for (const OptimizerState* member : members_) extend(all, member->pieces());
  return all;
}

void ListState::reserve() {
  for (OptimizerState* member : members_) member->reserve();
}

void ListState::evict() {
  for (OptimizerState* member : members_) member->evict();
}

void ListState::discard() {
  for (OptimizerState* member : members_) member->discard();
}

std::string ListState::failure() const {
  for (const OptimizerState* member : members_) {
    if (std::string cause = member->failure(); !cause.empty()) return cause;
  }
  return "";
}

void ListState::after_load() {
  for (OptimizerState* member : members_) member->after_load();
}

std::int64_t ListState::bytes() const { return sum_over(members_, &OptimizerState::bytes); }

}  // namespace shardwise
