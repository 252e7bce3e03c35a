#pragma once

#include <cstdint>
#include <optional>

#include "engine/plan/plan.h"
#include "shardwise/report.h"

namespace shardwise {

/// This reacts to steps whose gradient is not finite, with the loss scale, a warning or an error.
class OverflowGuard {
 public:
  struct State {
    double scale = 1;
    /// This many overflows are left before the scale halves.
    std::int64_t credit = 0;
    std::int64_t clean_in_a_row = 0;
    std::int64_t skipped_in_a_row = 0;
  };

  explicit OverflowGuard(const Plan& plan);

  [[nodiscard]] double scale() const { return state_.scale; }

  void record_clean_step();

  /// Fills in the report. Throws NonFiniteError once skipping cannot be expected to help.
  void record_skipped_step(StepReport& report);

  [[nodiscard]] const State& state() const { return state_; }

  /// A fixed scale is an option of this run, and stays.
  void restore(const State& saved);

 private:
  std::optional<LossScale> dynamic_;
  std::int64_t limit_;
  State state_;
};

}  // namespace shardwise
