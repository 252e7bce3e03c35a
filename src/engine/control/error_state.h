#pragma once

#include <exception>
#include <functional>
#include <string>
#include <utility>

#include "shardwise/error.h"

namespace shardwise {

/// This holds the errors that one rank knows of. A rank cannot throw alone, since the others would
/// wait for it, so each kind waits for a point at which all ranks learn of it:
///
///   a deferred error   until the next collective call, which raises it
///   a gradient error   until the gradients are dropped; every step raises it
///   a failure          for good, or until a load if all ranks met it at the same point
///
/// A Store keeps the loss of state on disk until it is overwritten, and a step makes it a failure.
class ErrorState {
 public:
  /// Of each kind, the first error stays.
  void defer(const std::string& error) { keep_first(deferred_, error); }
  std::string take_deferred() { return std::exchange(deferred_, ""); }

  void report_gradient_error(const std::string& error) { keep_first(gradient_error_, error); }
  [[nodiscard]] const std::string& gradient_error() const { return gradient_error_; }
  void clear_gradient_error() { gradient_error_.clear(); }

  /// Says that all ranks leave the failing call at the same point, so they can still communicate.
  void expect_failure_on_all_ranks() { is_recoverable_ = true; }

  [[nodiscard]] bool is_intact() const { return failure_.empty(); }

  /// Throws if an earlier call failed halfway.
  void require_intact() const {
    if (is_intact()) return;
    const std::string until = is_recoverable_ ? " until it loads a checkpoint" : "";
    throw Error("this optimizer cannot go on" + until +
                ", because an earlier call failed halfway: " + failure_);
  }

  /// Runs `work`. Bad input leaves the engine usable, and any other exception is a failure.
  template <class Work>
  auto guarded(const Work& work) {
    require_intact();
    try {
      return work();
    } catch (const InvalidInput&) {
      throw;
    } catch (const NonFiniteError&) {
      throw;
    } catch (const std::exception& error) {
      failure_ = error.what();
      throw;
    }
  }

  /// This is guarded() for work that replaces all weights and state, and so can end a failure.
  void recovering(const std::function<void()>& work) {
    if (!std::exchange(is_recoverable_, false)) return guarded(work);
    std::string failure = std::exchange(failure_, "");
    try {
      guarded(work);
    } catch (const InvalidInput&) {
      failure_ = std::move(failure);
      is_recoverable_ = true;
      throw;
    }
  }

 private:
  static void keep_first(std::string& kept, const std::string& error) {
    if (kept.empty()) kept = error;
  }

  std::string deferred_;
  std::string gradient_error_;
  std::string failure_;
  bool is_recoverable_ = false;
};

}  // namespace shardwise
