#include "engine/control/control_channel.h"

#include <algorithm>

#include "comm/messages.h"
#include "util/lists.h"

namespace shardwise {

std::uint32_t ControlChannel::join(Coordinator& member, std::shared_ptr<Communicator> ranks) {
  joined_ = std::ranges::max(gather_values(*ranks, joined_)) + 1;
  replay = {};
  unanswered.reset();
  const std::scoped_lock lock(mutex_);
  ranks_.swap(ranks);
  // What is still under way ended in an error, and other ranks may have dropped that engine.
  for (auto& [engine, other] : members_) other.activities.clear();
  has_open_pass = has_run_pass = false;
  members_[joined_] = {&member};
  return joined_;
}

void ControlChannel::leave(std::uint32_t engine) {
  // Closing the connections may run the frontend's code, so it comes after the lock has gone.
  std::shared_ptr<Communicator> unused;
  const std::scoped_lock lock(mutex_);
  members_.erase(engine);
  if (members_.empty()) ranks_.swap(unused);
}

Coordinator* ControlChannel::member(std::uint32_t engine) const {
  const std::scoped_lock lock(mutex_);
  const auto found = members_.find(engine);
  return found == members_.end() ? nullptr : found->second.coordinator;
}

void ControlChannel::set(std::uint32_t engine, Activity activity, bool is_active) {
  const std::scoped_lock lock(mutex_);
  std::vector<Activity>& activities = members_.at(engine).activities;
  std::erase(activities, activity);
  if (is_active) activities.push_back(activity);
}

std::vector<Coordinator*> ControlChannel::members_in(Activity activity) const {
  const std::scoped_lock lock(mutex_);
  std::vector<Coordinator*> found;
  for (const auto& [engine, member] : members_) {
    if (contains(member.activities, activity)) found.push_back(member.coordinator);
  }
  return found;
}

}  // namespace shardwise
