#include "engine/update/pass_driver.h"

#include <cmath>

#include "comm/messages.h"
#include "util/lists.h"
#include "util/profiler.h"

namespace shardwise {

PassDriver::Pass PassDriver::prepare(const RuleFor& rule_for, Phase phase) const {
  const TensorTable& table = context_.table;
  Pass pass{std::vector<std::optional<TensorRule>>(table.size()), {}};
  for (std::size_t bucket = 0; bucket < table.buckets().size(); ++bucket) {
    for (const Segment& s : table.shard_segments(bucket)) {
      if (!chosen_[s.tensor] || pass.rules[s.tensor]) continue;
      const TensorRule& rule = pass.rules[s.tensor].emplace(rule_for(s.tensor));
      if (const auto* compressed = std::get_if<AnyPass>(&rule)) {
        pass.use |= state_use(compressed, phase);
      } else {
        add_plain_rule(pass, std::get<PlainRule>(rule).rule, phase);
      }
    }
  }
  return pass;
}

void PassDriver::add_plain_rule(Pass& pass, const AnyRule* rule, Phase phase) const {
  if (pass.plain.contains(rule)) return;  // Most tensors share their coefficients.
  StateUse use = state_use(rule, phase);
  const StateUse measuring = adapts(*rule) ? state_use(rule, Phase::kMeasure) : StateUse{};
  const bool repeats = context_.plan.bits.state < 32 && measuring.written.any();
  if (repeats && phase == Phase::kMeasure) use.written.reset();
  if (repeats && phase == Phase::kApply) use |= measuring;
  pass.plain[rule] = {use.touched, repeats};
  pass.use |= use;
}

void PassDriver::run(const Pass& pass, std::size_t bucket, const Kernel& kernel) const {
  const ShardedState::Arrays arrays = state_.open(bucket, pass.use);
  std::vector<UpdateSpan> spans = state_.spans(bucket, arrays, gradients_, chosen_);
  std::vector<TensorView> masks;
  for (UpdateSpan& span : spans) {
    span.gradient_scale = gradient_scale_;
    const TensorRule& rule = pass.rules[span.tensor].value();
    if (const auto* plain = std::get_if<PlainRule>(&rule)) {
      span.rule = plain->rule;
      span.norms = plain->norms;
      const auto& [touched, repeats] = pass.plain.at(plain->rule);
      span.compact.repeats_measure = repeats;
      // An array that only the bucket's other tensors use must not be rounded again.
      for (std::size_t i = 0; i < kMaxCompact; ++i) {
        if (!touched[i]) span.compact.state[i] = {};
      }
      continue;
    }
    span.rule = &std::get<AnyPass>(rule);
    const TensorView& mask = context_.table[span.tensor].momentum_mask;
    if (mask.data == nullptr || !pass.use.touched[passes::kMask]) continue;
    // With offload the kernel runs on the host, but the mask is on the GPU.
    const TensorView own = mask.slice(span.begin, span.weight.size);
    masks.push_back(context_.backend->offloads() ? context_.backend->clone_as_state(own) : own);
    span.state[passes::kMask] = static_cast<float*>(masks.back().data);
  }
  follow_directions(bucket, spans);
  kernel(spans);
}

std::vector<Segment> PassDriver::chosen_segments(std::size_t bucket) const {
  const std::span<const Segment> all = context_.table.shard_segments(bucket);
  std::vector<Segment> segments;
  std::ranges::copy_if(all, std::back_inserter(segments),
                       [&](const Segment& s) { return chosen_[s.tensor]; });
  return segments;
}

PassDriver PassDriver::along(Directions directions) const {
  PassDriver driver = *this;
  driver.directions_ = std::move(directions);
  return driver;
}

void PassDriver::follow_directions(std::size_t bucket, std::span<UpdateSpan> spans) const {
  if (directions_.by_bucket.empty() || directions_.by_bucket[bucket].data == nullptr) return;
  const std::vector<Segment> segments = chosen_segments(bucket);
  for (std::size_t i = 0; i < spans.size(); ++i) {
    spans[i].gradient = place_of(directions_.by_bucket[bucket], segments[i]);
    spans[i].gradient_scale = directions_.scales[spans[i].tensor];
  }
}

void PassDriver::apply_into(const Directions& directions, const RuleFor& rule_for) const {
  Pass pass = prepare(rule_for, Phase::kApply);
  pass.use.touches_weight = pass.use.writes_weight = false;
  state_.for_each_bucket(pass.use, [&](std::size_t bucket) {
    if (directions.by_bucket[bucket].data == nullptr) return;
    run(pass, bucket, [&](std::span<UpdateSpan> spans) {
      const std::vector<Segment> segments = chosen_segments(bucket);
      for (std::size_t i = 0; i < spans.size(); ++i) {
        spans[i].weight = place_of(directions.by_bucket[bucket], segments[i]);
        spans[i].compact.master = {};
      }
      context_.backend->apply(spans);
    });
  });
}

void PassDriver::run_all(const Pass& pass, const Kernel& kernel) const {
  state_.for_each_bucket(pass.use, [&](std::size_t bucket) { run(pass, bucket, kernel); });
}

void PassDriver::measure_into(const RuleFor& rule_for, const DeviceArray<LayerNorms>& norms) const {
  run_all(prepare(rule_for, Phase::kMeasure), [&](std::span<UpdateSpan> spans) {
    for (UpdateSpan& span : spans) span.norms = norms.at(span.tensor);
    context_.backend->measure(spans);
  });
}

std::vector<NormSums> PassDriver::measure(const RuleFor& rule_for) const {
  const DeviceArray<LayerNorms> norms(*context_.backend, chosen_.size());
  measure_into(rule_for, norms);
  return mapped(norms.read(), &LayerNorms::squares);
}

std::vector<std::array<double, 2>> PassDriver::norms(const RuleFor& rule_for) const {
  return mapped(sum_values(*context_.shard_group, measure(rule_for)), [](const NormSums& squares) {
    return std::array{std::sqrt(squares[0].value()), std::sqrt(squares[1].value())};
  });
}

void PassDriver::add_across_ranks(const DeviceArray<LayerNorms>& norms) const {
  const TensorTable& table = context_.table;
  if (!table.has_splits()) return context_.shard_group->sum_integers(norms.bytes())->wait();
  // No smaller group has every tensor once, so all ranks add, and only first copies count.
  constexpr std::int64_t kBytes = sizeof(LayerNorms);
  std::vector<Copy> cleared;
  for (const std::size_t tensor : where(chosen_)) {
    if (table.mesh_of_tensor(tensor).replicate_rank() == 0) continue;
    cleared.push_back(
        {norms.bytes().slice(static_cast<std::int64_t>(tensor) * kBytes, kBytes), {}});
  }
  context_.backend->copy(cleared);
  context_.dp_group->sum_integers(norms.bytes())->wait();
}

void PassDriver::find_trust(const RuleFor& rule_for, const DeviceArray<LayerNorms>& norms) const {
  const ProfilerRange range("trust_ratios");
  measure_into(rule_for, norms);
  add_across_ranks(norms);
  context_.backend->find_trust(mapped(where(chosen_), [&](std::size_t tensor) {
    const AnyRule* rule = std::get<PlainRule>(rule_for(tensor)).rule;
    return UpdateSpan{.weight = {}, .gradient = {}, .rule = rule, .norms = norms.at(tensor)};
  }));
}

std::vector<float> PassDriver::maxima(const RuleFor& rule_for) const {
  std::vector<float> largest(chosen_.size());
  run_all(prepare(rule_for, Phase::kMaximum), [&](std::span<UpdateSpan> spans) {
    const std::vector<float> found = context_.backend->maxima(spans);
    for (std::size_t i = 0; i < spans.size(); ++i) combine(largest[spans[i].tensor], found[i]);
  });
  const std::vector<float> all = gather_lists(*context_.shard_group, largest);
  for (std::size_t i = 0; i < all.size(); ++i) combine(largest[i % largest.size()], all[i]);
  return largest;
}

void PassDriver::apply(const RuleFor& rule_for) const {
  run_all(prepare(rule_for, Phase::kApply), [&](auto spans) { context_.backend->apply(spans); });
}

void PassDriver::apply_when_needed(const RuleFor& rule_for,
                                   const std::shared_ptr<const void>& owner) const {
  const auto driver = std::make_shared<const PassDriver>(*this);
  const auto pass = std::make_shared<const Pass>(prepare(rule_for, Phase::kApply));
  for (std::size_t bucket = 0; bucket < context_.table.buckets().size(); ++bucket) {
    context_.pending_weights.defer(bucket, [driver, pass, owner, bucket] {
      const ProfilerRange range("update");
      Backend& backend = *driver->context_.backend;
      driver->run(*pass, bucket, [&](auto spans) { backend.apply(spans); });
      return backend.mark();
    });
  }
}

void PassDriver::apply_and_all_gather(const RuleFor& rule_for) const {
  const Pass pass = prepare(rule_for, Phase::kApply);
  const std::vector<TensorView> weights = context_.table.weights(chosen_);
  Backend& backend = *context_.backend;
  TransferWindow window(context_.plan.buckets_in_flight());
  const auto update = [&](std::size_t bucket) {
    run(pass, bucket, [&](auto spans) { backend.apply(spans); });
    const Bucket& layout = context_.table.buckets()[bucket];
    Pending gather = context_.all_gather_of(layout).complete(layout, weights);
    if (!context_.plan.overlap_step) {
      window.push(std::move(gather));
    } else if (context_.plan.placement.device == Device::kCpu) {
      context_.pending_weights.add(bucket, std::move(gather));
    } else {
      window.push(std::move(gather),
                  [&, bucket] { context_.pending_weights.add(bucket, backend.mark()); });
    }
  };
  state_.for_each_bucket(pass.use, update, Access::kUpdate, ShardedState::Order::kForward);
  window.drain();
}

}  // namespace shardwise
