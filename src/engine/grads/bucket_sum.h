#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <stdexcept>
#include <utility>

#include "backend/backend.h"
#include "layout/layout.h"

namespace shardwise {

struct Gradient {
  /// A view without data counts as zeros.
  TensorView view;
  /// Nothing else can write to its memory, so the engine may go on reading it until the step.
  bool exclusive = false;
};

/// This is the fp32 sum of the gradients in this rank's shard of one bucket.
///
/// A sum of one term can alias autograd's gradients, which saves a pass and the sum's memory. A
/// bucket that has once needed that memory aliases no more, since it would then hold both.
class BucketSum {
 public:
  BucketSum(TensorView values, std::span<const Segment> segments)
      : values_(std::move(values)), segments_(segments.begin(), segments.end()) {}

  /// Takes `gradients`, which are indexed by tensor, as the first term if all are exclusive.
  bool try_to_alias(std::span<const Gradient> gradients) {
    const auto is_exclusive = [&](const Segment& s) {
      return gradients[s.tensor].exclusive && gradients[s.tensor].view.data != nullptr;
    };
    if (is_started_ || was_summed_ || !std::ranges::all_of(segments_, is_exclusive)) return false;
    for (const Segment& s : segments_) aliased_[s.tensor] = gradients[s.tensor].view;
    return is_started_ = true;
  }

  void stop_aliasing(Backend& backend) {
    was_summed_ = true;
    if (aliased_.empty()) return;
    std::vector<Sum> sums;
    for (const Segment& s : segments_) sums.push_back({place_of(values_, s), {of(s)}, true});
    backend.add(sums);
    aliased_.clear();
  }

  /// Returns whether the sum had no term yet. Its memory is then stale, which saves clearing it.
  bool start() { return !std::exchange(is_started_, true); }

  void clear() {
    is_started_ = false;
    aliased_.clear();
  }

  /// The result is in fp32, or in the dtype of an aliased gradient.
  [[nodiscard]] TensorView of(const Segment& segment) const {
    return aliased_.empty() ? place_of(values_, segment)
                            : elements_of(aliased_.at(segment.tensor), segment);
  }

  [[nodiscard]] const TensorView& values() const {
    if (!aliased_.empty()) throw std::logic_error("these gradients were never summed");
    return values_;
  }

  [[nodiscard]] std::int64_t bytes() const { return values_.bytes(); }

 private:
  TensorView values_;
  std::vector<Segment> segments_;
  bool is_started_ = false;
  bool was_summed_ = false;
  std::map<std::size_t, TensorView> aliased_;
};

}  // namespace shardwise
