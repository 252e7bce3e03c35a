// What every wait for other ranks does once it is slow, whatever the transport.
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

  /// "step", "the forward of 'blocks.0'", or empty.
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
  /// Called about once a second during a wait, which it may end by throwing.
  std::function<void()> on_idle = {};
  /// Where this rank is. A host may know more than CurrentCall does.
  std::function<std::string()> where = &CurrentCall::name;
};

/// One wait. Ranks are numbered as in the whole job.
class Wait {
 public:
  using Duration = std::chrono::duration<double>;
  /// The ranks that have not arrived; none if the transport cannot tell.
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

  const WaitPolicy& policy_;
  int rank_;
  bool has_warned_ = false;
  Duration last_idle_{0};
};

}  // namespace shardwise
