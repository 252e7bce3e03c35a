#include "engine/grads/grad_edits.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "util/digest.h"
#include "util/lists.h"

namespace shardwise {

GradEdit& GradEdits::edit(std::size_t tensor) {
  was_edited_ = true;
  return edits_.at(tensor);
}

void GradEdits::clamp(std::size_t tensor, double low, double high) {
  GradEdit& edited = edit(tensor);
  // As in torch, the upper limit wins if the two cross.
  const auto clamped = [&](double value) { return std::min(std::max(value, low), high); };
  if (!std::isfinite(edited.factor)) return;
  if (edited.factor == 0) {
    const auto constant = static_cast<float>(clamped(0));
    if (constant != 0) edited = {.is_zero = true, .bounds = {constant, constant}};
    return;
  }
  // The clamp moves in front of the factor, where it narrows the bounds so far.
  const auto narrowed = [&](double bound) {
    const double after = bound * edited.factor;
    return static_cast<float>(clamped(after) == after ? bound : clamped(after) / edited.factor);
  };
  edited.bounds = {narrowed(edited.bounds.low), narrowed(edited.bounds.high)};
}

void GradEdits::clear() {
  if (std::exchange(was_edited_, false)) edits_.assign(edits_.size(), {});
}

bool GradEdits::empty() const {
  const auto does_nothing = [](const GradEdit& e) { return e.only_scales() && e.factor == 1; };
  return !was_edited_ || std::ranges::all_of(edits_, does_nothing);
}

bool GradEdits::clamps() const {
  return was_edited_ && std::ranges::any_of(edits_, &GradEdit::clamps);
}

bool GradEdits::only_scale() const {
  return !was_edited_ || std::ranges::all_of(edits_, &GradEdit::only_scales);
}

std::optional<float> GradEdits::common_factor(const std::vector<bool>& chosen) const {
  std::optional<float> common;
  for (const std::size_t tensor : where(chosen)) {
    if (common.value_or(edits_[tensor].factor) != edits_[tensor].factor) return std::nullopt;
    common = edits_[tensor].factor;
  }
  return common.value_or(1);
}

std::uint64_t GradEdits::digest(std::uint64_t seed) const {
  std::vector<double> numbers;
  for (const GradEdit& e : edits_) {
    // A double holds the digest's upper bits exactly.
    const auto values = static_cast<double>(e.fingerprint >> 11U);
    const double is_zero = e.is_zero ? 1 : 0;
    for (const double number :
         std::array<double, 5>{is_zero, values, e.bounds.low, e.bounds.high, e.factor}) {
      numbers.push_back(std::isnan(number) ? std::numeric_limits<double>::quiet_NaN() : number);
    }
  }
  return shardwise::digest(letters_of(numbers), seed);
}

}  // namespace shardwise
