#include "engine/update/pass_driver.h"

#include <map>
#include <set>

#include "comm/messages.h"
#include "util/lists.h"

namespace shardwise {

PassDriver::Pass PassDriver::prepare(const RuleFor& rule_for, Phase phase) const {
  const TensorTable& table = context_.table;
  Pass pass{std::vector<std::optional<TensorRule>>(table.size()), {}};
  std::set<const AnyRule*> seen;  // Most tensors share their coefficients.
  for (std::size_t bucket = 0; bucket < table.buckets().size(); ++bucket) {
    for (const Segment& s : table.shard_segments(bucket)) {
      if (!chosen_[s.tensor] || pass.rules[s.tensor]) continue;
      const TensorRule& rule = pass.rules[s.tensor].emplace(rule_for(s.tensor));
      if (const auto* compressed = std::get_if<AnyPass>(&rule)) {
        pass.use |= state_use(compressed, phase);
      } else if (const AnyRule* plain = std::get<0>(rule).rule; seen.insert(plain).second) {
        pass.use |= state_use(plain, phase);
      }
    }
  }
  return pass;
}

void PassDriver::run(const Pass& pass, std::size_t bucket, const Kernel& kernel) const {
  const ShardedState::Arrays arrays = state_.open(bucket, pass.use);
  std::vector<UpdateSpan> spans = state_.spans(bucket, arrays, gradients_, chosen_);
  std::vector<TensorView> masks;
  for (UpdateSpan& span : spans) {
    span.gradient_scale = gradient_scale_;
    const TensorRule& rule = pass.rules[span.tensor].value();
    if (const auto* plain = std::get_if<RuleStep::Coefficients>(&rule)) {
      span.rule = plain->rule;
      span.trust = plain->trust;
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
  kernel(spans);
}

template <class Result>
std::vector<Result> PassDriver::collect(
    const Pass& pass, std::vector<Result> (Backend::*kernel)(std::span<const UpdateSpan>)) const {
  std::vector<Result> totals(context_.table.size());
  state_.for_each_bucket(pass.use, [&](std::size_t bucket) {
    run(pass, bucket, [&](std::span<const UpdateSpan> spans) {
      const std::vector<Result> found = (*context_.backend.*kernel)(spans);
      for (std::size_t i = 0; i < spans.size(); ++i) combine(totals[spans[i].tensor], found[i]);
    });
  });
  return totals;
}

std::vector<NormSums> PassDriver::measure(const RuleFor& rule_for) const {
  return collect(prepare(rule_for, Phase::kMeasure), &Backend::measure);
}

std::vector<std::array<double, 2>> PassDriver::norms(const RuleFor& rule_for) const {
  const TensorTable& table = context_.table;
  const std::vector<NormSums> own = measure(rule_for);
  std::map<Axes, std::vector<std::size_t>> tensors_by_axes;
  for (const std::size_t tensor : where(chosen_)) {
    if (table.buckets_of(tensor).empty()) continue;
    tensors_by_axes[table.buckets()[table.buckets_of(tensor)[0]].norm_axes].push_back(tensor);
  }
  std::vector<std::array<double, 2>> norms(table.size());
  for (const auto& [axes, tensors] : tensors_by_axes) {
    const std::vector<NormSums> sums =
        sum_values(context_.group(axes), mapped(tensors, [&](std::size_t t) { return own[t]; }));
    for (std::size_t i = 0; i < tensors.size(); ++i) norms[tensors[i]] = roots_of(sums[i]);
  }
  return norms;
}

std::vector<float> PassDriver::maxima(const RuleFor& rule_for) const {
  std::vector<float> largest = collect(prepare(rule_for, Phase::kMaximum), &Backend::maxima);
  const std::vector<float> all = gather_lists(*context_.shard_group, largest);
  for (std::size_t i = 0; i < all.size(); ++i) combine(largest[i % largest.size()], all[i]);
  return largest;
}

void PassDriver::apply(const RuleFor& rule_for) const {
  const Pass pass = prepare(rule_for, Phase::kApply);
  state_.for_each_bucket(pass.use, [&](std::size_t bucket) {
    run(pass, bucket, [&](auto spans) { context_.backend->apply(spans); });
  });
}

void PassDriver::apply_and_all_gather(const RuleFor& rule_for) const {
  Update update(*this, rule_for);
  state_.for_each_bucket(update.pass_.use, [&](std::size_t bucket) { update.apply(bucket); });
  for (std::size_t bucket = 0; bucket < update.numbers_.size(); ++bucket) update.wait(bucket);
}

PassDriver::Update::Update(const PassDriver& driver, const RuleFor& rule_for)
    : driver_(driver),
      pass_(driver.prepare(rule_for, Phase::kApply)),
      weights_(driver.context_.table.weights(driver.chosen_)),
      all_gather_(*driver.context_.backend, driver.context_.buffers, *driver.context_.shard_group),
      numbers_(driver.context_.table.buckets().size()) {}

void PassDriver::Update::apply(std::size_t bucket) {
  EngineContext& context = driver_.context_;
  driver_.run(pass_, bucket, [&](auto spans) { context.backend->apply(spans); });
  numbers_[bucket] = all_gather_.complete(context.table.buckets()[bucket], weights_);
}

}  // namespace shardwise
