#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/backend.h"

namespace shardwise {

/// This is all that was done to one gradient: it is now `factor` times its clamped base.
struct GradEdit {
  /// The base is zero, or else `values` if they have data, or else the ranks' sum.
  bool is_zero = false;
  TensorView values = {};
  Bounds bounds = {};
  float factor = 1;
  /// Ranks compare this in place of `values`.
  std::uint64_t fingerprint = 0;

  [[nodiscard]] bool replaces_sum() const { return is_zero || values.data != nullptr; }
  [[nodiscard]] bool clamps() const { return bounds != Bounds{}; }
  [[nodiscard]] bool only_scales() const { return !replaces_sum() && !clamps(); }
};

/// This holds the user's edits of the gradients, until all ranks apply them to the sums together.
///
/// No rank may apply an edit by itself. One that is behind, because it stops to log, must still get
/// the sums as they were before that edit, and even before a step or a zero_grad.
class GradEdits {
 public:
  void resize(std::size_t tensors) { edits_.resize(tensors); }
  const GradEdit& operator[](std::size_t tensor) const { return edits_.at(tensor); }
  [[nodiscard]] std::span<const GradEdit> all() const { return edits_; }

  void scale(std::size_t tensor, float factor) { edit(tensor).factor *= factor; }
  void clamp(std::size_t tensor, double low, double high);
  void replace(std::size_t tensor, GradEdit replacement) { edit(tensor) = std::move(replacement); }
  void clear();

  [[nodiscard]] bool empty() const;
  [[nodiscard]] bool clamps() const;
  [[nodiscard]] bool only_scale() const;

  /// Returns the factor of the `chosen` tensors, if they all have the same.
  [[nodiscard]] std::optional<float> common_factor(const std::vector<bool>& chosen) const;

  [[nodiscard]] std::uint64_t digest(std::uint64_t seed) const;

 private:
  GradEdit& edit(std::size_t tensor);

  std::vector<GradEdit> edits_;
  /// This spares each control exchange a walk over all tensors.
  bool was_edited_ = false;
};

}  // namespace shardwise
