#include "engine/grads/overflow_guard.h"

#include <algorithm>

#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise {
namespace {

constexpr std::int64_t kWarnAfter = 3;

}  // namespace

OverflowGuard::OverflowGuard(const Plan& plan) : limit_(plan.max_skipped_steps) {
  if (!plan.loss_scale) return;
  state_.scale = plan.loss_scale->initial;
  if (!plan.loss_scale->dynamic) return;
  dynamic_ = plan.loss_scale;
  state_.credit = dynamic_->hysteresis;
}

void OverflowGuard::record_clean_step() {
  state_.skipped_in_a_row = 0;
  const std::int64_t before = state_.clean_in_a_row++;
  if (dynamic_ && before > 0 && before % dynamic_->window == 0) {
    state_.scale *= 2;
    state_.credit = dynamic_->hysteresis;
  }
}

void OverflowGuard::record_skipped_step(StepReport& report) {
  state_.clean_in_a_row = 0;
  report.skipped = true;
  report.skipped_in_a_row = ++state_.skipped_in_a_row;
  const std::string streak =
      concat("the gradient was not finite for ", counted(state_.skipped_in_a_row, "step"),
             " in a row, so no update was made");
  const std::string advice = "; look for the source of the NaN or infinity, or lower the rate";

  if (state_.skipped_in_a_row >= limit_) {
    throw NonFiniteError(concat(streak, " (max_skipped_steps is ", limit_, ")", advice));
  }
  // A dynamic scale overflows by design while it looks for its level.
  if (!dynamic_) {
    if (state_.skipped_in_a_row == kWarnAfter) {
      report.warning = concat(streak, ". At ", limit_, " (max_skipped_steps) this is an error");
    }
  } else if (state_.credit > 1) {
    --state_.credit;
  } else if (state_.scale > dynamic_->minimum) {
    state_.scale = std::max(state_.scale / 2, dynamic_->minimum);
  } else {
    throw NonFiniteError(
        concat(streak, ", and the loss scale is at its minimum of ", dynamic_->minimum, advice));
  }
}

void OverflowGuard::restore(const State& saved) {
  state_.clean_in_a_row = saved.clean_in_a_row;
  state_.skipped_in_a_row = saved.skipped_in_a_row;
  // Only a dynamic scale has credit.
  if (dynamic_ && saved.credit > 0) state_ = saved;
}

}  // namespace shardwise
