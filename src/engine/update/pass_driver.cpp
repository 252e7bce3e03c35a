#include "engine/update/pass_driver.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "comm/messages.h"
#include "engine/context/bucket_all_gather.h"

namespace shardwise {
namespace {

/// The view itself, unless offload has taken the state elsewhere.
TensorView beside_state(Backend& backend, const TensorView& values) {
  if (!backend.offloads()) return values;
  TensorView copy = backend.allocate_state(values.dtype, values.size);
  backend.copy(std::array{Copy{copy, values}});
  return copy;
}

}  // namespace

void PassDriver::for_each_bucket(const PassFor& pass_for, Phase phase, const Work& work) const {
  const TensorTable& table = context_.table;
  std::vector<std::optional<AnyPass>> passes(table.size());
  StateUse use;
  for (std::size_t bucket = 0; bucket < table.buckets().size(); ++bucket) {
    for (const Segment& s : table.shard_segments(bucket)) {
      if (!chosen_[s.tensor] || passes[s.tensor]) continue;
      use |= state_use(&passes[s.tensor].emplace(pass_for(s.tensor)), phase);
    }
  }
  state_.for_each_bucket(use, [&](std::size_t bucket, const ShardedState::Arrays& arrays) {
    std::vector<UpdateSpan> spans = state_.spans(bucket, arrays, gradients_, chosen_);
    std::vector<TensorView> masks;
    for (UpdateSpan& span : spans) {
      span.rule = &*passes[span.tensor];
      span.gradient_scale = gradient_scale_;
      const TensorView& mask = table[span.tensor].momentum_mask;
      if (mask.data == nullptr || !use.touched[passes::kMask]) continue;
      masks.push_back(beside_state(*context_.backend, mask.slice(span.begin, span.weight.size)));
      span.state[passes::kMask] = static_cast<float*>(masks.back().data);
    }
    work(bucket, spans);
  });
}

std::vector<NormSums> PassDriver::measure(const PassFor& pass_for) const {
  std::vector<NormSums> totals(context_.table.size());
  const auto work = [&](std::size_t /*bucket*/, std::span<const UpdateSpan> spans) {
    const std::vector<NormSums> measured = context_.backend->measure(spans);
    for (std::size_t i = 0; i < spans.size(); ++i) totals[spans[i].tensor] += measured[i];
  };
  for_each_bucket(pass_for, Phase::kMeasure, work);
  return totals;
}

std::vector<std::array<double, 2>> PassDriver::norms(const PassFor& pass_for) const {
  std::vector<std::array<double, 2>> norms;
  for (const auto& [first, second] : sum_values(*context_.shard_group, measure(pass_for))) {
    norms.push_back({std::sqrt(first.value()), std::sqrt(second.value())});
  }
  return norms;
}

std::vector<float> PassDriver::maxima(const PassFor& pass_for) const {
  std::vector<float> largest(context_.table.size());
  for_each_bucket(pass_for, Phase::kMaximum,
                  [&](std::size_t /*bucket*/, std::span<const UpdateSpan> spans) {
                    const std::vector<float> found = context_.backend->maxima(spans);
                    for (std::size_t i = 0; i < spans.size(); ++i) {
                      largest[spans[i].tensor] = std::max(largest[spans[i].tensor], found[i]);
                    }
                  });
  const std::vector<float> all = gather_lists(*context_.shard_group, largest);
  for (std::size_t i = 0; i < all.size(); ++i) {
    largest[i % largest.size()] = std::max(largest[i % largest.size()], all[i]);
  }
  return largest;
}

void PassDriver::apply(const PassFor& pass_for) const {
  for_each_bucket(pass_for, Phase::kApply,
                  [&](std::size_t /*bucket*/, std::span<const UpdateSpan> spans) {
                    context_.backend->apply(spans);
                  });
}

void PassDriver::apply_and_all_gather(const PassFor& pass_for) const {
  BucketAllGather all_gather(context_, context_.table.weights(chosen_));
  for_each_bucket(pass_for, Phase::kApply,
                  [&](std::size_t bucket, std::span<const UpdateSpan> spans) {
                    context_.backend->apply(spans);
                    all_gather.publish(bucket);
                  });
  all_gather.finish();
}

}  // namespace shardwise
