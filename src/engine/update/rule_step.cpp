#include "engine/update/rule_step.h"

#include <cmath>

#include "comm/messages.h"

namespace shardwise {

RuleStep::RuleStep(const RuleKind& kind, std::span<const Settings> groups, std::size_t tensors,
                   float gradient_scale)
    : kind_(kind), groups_(groups), gradient_scale_(gradient_scale), tensors_(tensors) {}

void RuleStep::include(std::size_t tensor, std::size_t group, StepCounts& counts) {
  auto found = prepared_.find({group, counts});
  if (found == prepared_.end()) {
    StepCounts after = counts;
    // Momentum that is switched on late must still see its first step as the first.
    if (kind_.state_in_use(groups_[group]).any()) ++after.updates;
    Prepared fresh{kind_.make(groups_[group], after), after};
    if (syncs(fresh.rule)) ++fresh.after.syncs;
    found = prepared_.emplace(std::pair(group, counts), fresh).first;
  }
  counts = found->second.after;
  tensors_[tensor].rule = &found->second.rule;
  if (shardwise::adapts(found->second.rule)) {
    tensors_[tensor].norms = norms_.size();
    norms_.emplace_back();
  }
}

StateUse RuleStep::use(Phase phase) const {
  StateUse all;
  for (const auto& [key, prepared] : prepared_) {
    if (phase == Phase::kApply || shardwise::adapts(prepared.rule)) {
      all |= state_use(&prepared.rule, phase);
    }
  }
  return all;
}

void RuleStep::complete(std::vector<UpdateSpan>& spans) const {
  for (UpdateSpan& span : spans) {
    span.rule = tensors_[span.tensor].rule;
    span.trust = tensors_[span.tensor].trust;
    span.gradient_scale = gradient_scale_;
  }
}

void RuleStep::measure(Backend& backend, std::vector<UpdateSpan> spans) {
  std::erase_if(spans, [&](const UpdateSpan& span) { return !tensors_[span.tensor].norms; });
  complete(spans);
  const std::vector<NormSums> measured = backend.measure(spans);
  for (std::size_t i = 0; i < spans.size(); ++i) {
    norms_[*tensors_[spans[i].tensor].norms] += measured[i];
  }
}

void RuleStep::exchange_norms(Communicator& holders) {
  norms_ = sum_values(holders, std::move(norms_));
  for (Tensor& tensor : tensors_) find_trust(tensor);
}

void RuleStep::find_trust(Tensor& tensor) const {
  if (!tensor.norms) return;
  const auto& [first, second] = norms_[*tensor.norms];
  tensor.trust = static_cast<float>(
      trust_ratio(*tensor.rule, std::sqrt(first.value()), std::sqrt(second.value())));
}

void RuleStep::step_full_tensors(Backend& backend, std::span<const UpdateSpan> full) {
  // On a CPU, a few tensors at a time, so that the second pass finds them in the cache.
  const bool is_batched = adapts() && full.front().weight.device == Device::kCpu;
  for (auto next = full.begin(); next != full.end();) {
    std::vector<UpdateSpan> batch;
    std::int64_t elements = 0;
    do {
      elements += batch.emplace_back(*next++).weight.size;
    } while (next != full.end() &&
             (!is_batched || elements + next->weight.size <= kCachedElements));

    if (adapts()) measure(backend, batch);
    for (const UpdateSpan& span : batch) find_trust(tensors_[span.tensor]);
    apply(backend, std::move(batch));
  }
}

void RuleStep::apply(Backend& backend, std::vector<UpdateSpan> spans) const {
  complete(spans);
  backend.apply(spans);
}

}  // namespace shardwise
