#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "engine/control/replay.h"

namespace shardwise {

class Coordinator;

/// The engines of one process that run on the same ranks make their control exchanges through one
/// channel, so that a rank which waits in one of them serves the others.
class ControlChannel {
 public:
  /// An engine is in the middle of these between its exchanges.
  enum class Activity : std::uint8_t { kForward, kBackward, kRound };

  /// Collective. Returns a number that is the same on all ranks. From now on the exchanges go over
  /// `ranks`, so a new engine depends on no older one's connections.
  std::uint32_t join(Coordinator& member, std::shared_ptr<Communicator> ranks);
  void leave(std::uint32_t engine);

  /// Returns null for an engine that has left.
  [[nodiscard]] Coordinator* member(std::uint32_t engine) const;
  [[nodiscard]] const std::shared_ptr<Communicator>& ranks() const { return ranks_; }

  void set(std::uint32_t engine, Activity activity, bool is_active);
  [[nodiscard]] std::vector<Coordinator*> members_in(Activity activity) const;

  /// A pass has made an exchange, so other ranks may be in it too, and need this one until it ends.
  bool has_open_pass = false;
  bool has_run_pass = false;

  Replay replay;

  /// This rank has gone on without the result of this exchange, and has yet to do its part.
  struct Unanswered {
    std::uint32_t engine = 0;
    std::function<ControlExchange()> wait;
  };
  std::optional<Unanswered> unanswered;

 private:
  struct Member {
    Coordinator* coordinator = nullptr;
    std::vector<Activity> activities = {};
  };

  /// A garbage collector may end an engine from any thread.
  mutable std::mutex mutex_;
  std::map<std::uint32_t, Member> members_;
  std::uint32_t joined_ = 0;
  std::shared_ptr<Communicator> ranks_;
};

}  // namespace shardwise
