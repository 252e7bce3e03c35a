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

void PassRunner::for_each_bucket(const PassFor& pass_for, Phase phase, const Work& work) const {
  const TensorTable& table = space_.table;
  std::vector<std::optional<AnyPass>> passes(table.size());
  StateUse use;
  for (std::size_t bucket = 0; bucket < table.buckets().size(); ++bucket) {
    for (const Segment& s : table.slice_segments(bucket)) {
      if (!chosen_[s.tensor] || passes[s.tensor]) continue;
      use |= state_use(&passes[s.tensor].emplace(pass_for(s.tensor)), phase);
    }
  }
  state_.for_each_bucket(use, [&](std::size_t bucket, const SlicedState::Arrays& arrays) {
    std::vector<UpdateSpan> spans = state_.spans(bucket, arrays, gradients_, chosen_);
    std::vector<TensorView> masks;
    for (UpdateSpan& span : spans) {
      span.rule = &*passes[span.tensor];
      span.gradient_scale = gradient_scale_;
      const TensorView& mask = table[span.tensor].momentum_mask;
      if (mask.data == nullptr || !use.touched[passes::kMask]) continue;
      masks.push_back(beside_state(*space_.backend, mask.slice(span.begin, span.weight.size)));
      span.state[passes::kMask] = static_cast<float*>(masks.back().data);
    }
    work(bucket, spans);
  });
}

std::vector<NormSums> PassRunner::measure(const PassFor& pass_for) const {
  std::vector<NormSums> totals(space_.table.size());
  const auto work = [&](std::size_t /*bucket*/, std::span<const UpdateSpan> spans) {
    const std::vector<NormSums> measured = space_.backend->measure(spans);
    for (std::size_t i = 0; i < spans.size(); ++i) totals[spans[i].tensor] += measured[i];
  };
  for_each_bucket(pass_for, Phase::kMeasure, work);
  return totals;
}

std::vector<std::array<double, 2>> PassRunner::norms(const PassFor& pass_for) const {
  std::vector<std::array<double, 2>> norms;
  for (const auto& [first, second] : sum_values(*space_.shard_group, measure(pass_for))) {
    norms.push_back({std::sqrt(first.value()), std::sqrt(second.value())});
  }
  return norms;
}

std::vector<float> PassRunner::maxima(const PassFor& pass_for) const {
  std::vector<float> largest(space_.table.size());
  for_each_bucket(pass_for, Phase::kMaximum,
                  [&](std::size_t /*bucket*/, std::span<const UpdateSpan> spans) {
                    const std::vector<float> found = space_.backend->maxima(spans);
                    for (std::size_t i = 0; i < spans.size(); ++i) {
                      largest[spans[i].tensor] = std::max(largest[spans[i].tensor], found[i]);
                    }
                  });
  const std::vector<float> all = gather_lists(*space_.shard_group, largest);
  for (std::size_t i = 0; i < all.size(); ++i) {
    largest[i % largest.size()] = std::max(largest[i % largest.size()], all[i]);
  }
  return largest;
}

void PassRunner::apply(const PassFor& pass_for) const {
  for_each_bucket(pass_for, Phase::kApply,
                  [&](std::size_t /*bucket*/, std::span<const UpdateSpan> spans) {
                    space_.backend->apply(spans);
                  });
}

void PassRunner::apply_and_publish(const PassFor& pass_for) const {
  Publisher publisher(space_, space_.table.weights(chosen_));
  for_each_bucket(pass_for, Phase::kApply,
                  [&](std::size_t bucket, std::span<const UpdateSpan> spans) {
                    space_.backend->apply(spans);
                    publisher.publish(bucket);
                  });
  publisher.finish();
}

}  // namespace shardwise
