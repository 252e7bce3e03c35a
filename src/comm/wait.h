// Every transport uses this to report and end a slow wait for other ranks.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "shardwise/error.h"

namespace shardwise {

/// Names what this thread is doing, for as long as it lives, unless an outer one does.
class CurrentCall {
 public:
  /// Both texts must outlive this.
  explicit CurrentCall(std::string_view call, std::string_view unit = {});
  CurrentCall(const CurrentCall&) = delete;
  CurrentCall& operator=(const CurrentCall&) = delete;
  ~CurrentCall();

  /// Returns "step" or "the forward of 'blocks.0'", for example, or an empty text.
  static std::string name();

 private:
  std::string_view call_;
  std::string_view unit_;
};

/// Its message already says where the rank waited, and for whom.
class FailedWait : public CommunicationError {
 public:
  using CommunicationError::CommunicationError;
};

struct WaitPolicy {
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  /// This runs about once a second during a wait, and may end it by throwing.
  std::function<void()> on_idle = {};
  /// Returns the call that this rank is in. A frontend may know more than CurrentCall does.
  std::function<std::string()> where = &CurrentCall::name;
  /// Returns what is known of where other ranks are stuck, as sentences, or an empty text.
  std::function<std::string()> where_others_are = {};
};

/// This watches one wait. Ranks have their numbers in the world.
class Wait {
 public:
  using Duration = std::chrono::duration<double>;
  /// Returns the ranks that have not arrived, or none if the transport cannot tell.
  using Missing = std::function<std::vector<int>()>;

  Wait(const WaitPolicy& policy, int rank) : policy_(policy), rank_(rank) {}

  /// Call it several times a second while nothing moves. After a minute, or half the time-out if
  /// that is less, it says once on stderr where this rank waits. At the time-out it throws.
  void check(Duration waited, const Missing& missing);

  /// Throws FailedWait.
  [[noreturn]] void fail(std::string_view cause) const;
  [[noreturn]] void fail_for_gone(const std::vector<int>& ranks) const;

 private:
  [[nodiscard]] std::string in_where() const;
  [[nodiscard]] std::string and_others() const;

  const WaitPolicy& policy_;
  int rank_;
  bool has_warned_ = false;
  Duration last_idle_{0};
};

}  // namespace shardwise
