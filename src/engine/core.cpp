#include "engine/core.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "comm/messages.h"
#include "comm/wait.h"
#include "engine/describe.h"
#include "engine/update/full_weights.h"
#include "util/digest.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {

EngineCore::EngineCore(const UpdaterFactory& make_updater, std::span<const Parameter> parameters,
                       std::vector<Hyperparameters> groups, const Options& options,
                       const std::shared_ptr<Communicator>& ranks, Partition partition,
                       std::span<const std::string> frontend_signature,
                       std::shared_ptr<ControlChannel> channel)
    : context_(options, make_updater.compresses, parameters, std::move(partition), ranks,
               std::move(channel)) {
  try_on_all_ranks(*context_.world, [&] { updater_ = make_updater.make(context_, 0); });
  register_parameters(std::move(groups), parameters, frontend_signature);
  context_.shards.take_weights(*context_.world);
  context_.broadcast_tied_weights();
  if (context_.plan.stage != 3) allocate_state();
}

void EngineCore::allocate_state() {
  grads_.sums().grow();
  updater_->prepare(groups_);
  reserve_on_all_ranks(context_, updater_->state());
  if (context_.plan.has_exchange_errors()) reserve_on_all_ranks(context_, exchange_state_);
  *context_.traffic = {};
}

void EngineCore::register_parameters(std::vector<Hyperparameters> groups,
                                     std::span<const Parameter> parameters,
                                     std::span<const std::string> frontend_signature) {
  TensorTable& table = context_.table;
  std::vector<std::string> signature;
  try_on_all_ranks(*context_.world, [&] {
    signature = updater_->check(groups);
    table.check(parameters, groups.size());
  });
  for (const Parameter& p : parameters) signature.push_back(table.signature(p));
  for (const Unit& unit : context_.partition.units) {
    signature.push_back(concat("a unit for ", unit.name, " of ", unit.tensors.size(), " tensors"));
  }
  extend(signature, frontend_signature);
  context_.coordinator.require_agreement_by_pp_stage(signature);
  if (context_.is_pipelined()) {
    require_agreement(*context_.world, updater_->shared_signature(groups));
    context_.require_matching_ties(parameters);
  }

  const std::size_t known = table.size();
  table.register_parameters(parameters, updater_->state_kinds(groups));
  FullTensors added;
  for (std::size_t t = known; t < table.size(); ++t) added[t] = table[t].weight;
  context_.broadcast_among_holders(added);
  context_.shards.follow_layout();

  groups_ = std::move(groups);
  grads_.follow_table();
}

void EngineCore::add_group(Hyperparameters group, const std::vector<Parameter>& parameters) {
  errors().guarded([&] {
    context_.coordinator.rendezvous({.call = Call::kAddGroup});
    std::vector<Hyperparameters> groups = groups_;
    groups.push_back(std::move(group));
    register_parameters(std::move(groups), parameters);
    grads_.grow();
    updater_->prepare(groups_);
  });
}

void EngineCore::restart(const std::vector<bool>& placed) {
  grads_.reset({});
  grads_.commit();
  updater_->state().forget_edits();
  context_.place(placed);
  grads_.grow();
  updater_->prepare(groups_);
}

void EngineCore::report_state_dict(StateDictUse use) {
  reported_.state_dict_use = std::max(reported_.state_dict_use, use);
}

void EngineCore::report_scaling(bool saw_backward, bool scaled) {
  reported_.saw_backward = saw_backward;
  reported_.scaled = scaled;
}

ControlExchange EngineCore::agree_on_gradient(Call call, std::int64_t micro_batches, double loss) {
  context_.pending_weights.wait_for_all();
  grads_.flush();
  std::vector<std::string> signature;
  const std::string error = error_from([&] {
    if (!errors().gradient_error().empty()) throw InvalidInput(errors().gradient_error());
    if (micro_batches < 0) {
      throw InvalidInput(concat("micro_batches must be at least 0, but is ", micro_batches));
    }
    if (call == Call::kFullGradients) return;
    signature = updater_->check(groups_);
    extend(signature, signature_);
    signature.push_back(updater_->state().history(context_.table.size()));
  });
  const int pp_size = context_.partition.pp_size;
  const auto shared = pp_size > 1 ? updater_->shared_signature(groups_) : decltype(signature){};
  ControlExchange all =
      context_.coordinator.rendezvous({.call = call,
                                       .state_dict_use = reported_.state_dict_use,
                                       .saw_backward = std::exchange(reported_.saw_backward, false),
                                       .scaled = reported_.scaled,
                                       .micro_batches = micro_batches,
                                       .loss = loss,
                                       .settings = digest(join(signature)),
                                       .shared_settings = digest(join(shared)),
                                       .present = digest_of_flags(grads_.present())},
                                      error);
  if (!all.all_equal(&ControlMessage::settings, pp_size)) {
    context_.coordinator.require_agreement_by_pp_stage(signature);
  }
  if (!all.all_equal(&ControlMessage::shared_settings)) require_agreement(*context_.world, shared);
  if (guard_.scale() != 1 && all.has_unscaled_loss(pp_size)) {
    throw InvalidInput(concat("the loss scale is ", guard_.scale(), ", but the loss was never ",
                              "scaled; call opt.scale(loss).backward(), or pass loss_scale=1 to ",
                              "shard()"));
  }
  if (all.total_micro_batches(context_.plan.mesh) == 0) {
    throw InvalidInput("micro_batches is 0 on every rank, so there is no mean gradient");
  }
  lone_savers_ = all.lone_savers();
  share_tied_presence();
  return all;
}

// A tied weight that one pipeline stage used has a gradient in all.
void EngineCore::share_tied_presence() {
  if (context_.partition.tied.empty()) return;
  std::vector<bool> used(context_.partition.tied.size());
  for (const Tie& tie : context_.ties) used[tie.number] = grads_.present()[tie.tensor];
  used = any_of_ranks(*context_.world, used);

  std::vector<bool> wanted(context_.table.size());
  for (const Tie& tie : context_.ties) wanted[tie.tensor] = used[tie.number];
  context_.place(wanted);
  grads_.grow();
  for (const std::size_t tensor : where(wanted)) grads_.add_zero(tensor);
}

std::vector<bool> EngineCore::present_anywhere(const ControlExchange& exchange) const {
  const bool is_shared = exchange.all_equal(&ControlMessage::present, context_.partition.pp_size);
  return is_shared ? grads_.present() : any_of_ranks(*context_.dp_group, grads_.present());
}

double EngineCore::divisor(const ControlExchange& exchange) const {
  return static_cast<double>(exchange.total_micro_batches(context_.plan.mesh)) * guard_.scale();
}

const StepReport& EngineCore::step(std::int64_t micro_batches) {
  if (begin_step(Call::kStep, micro_batches).finite) apply_step();
  finish_step();
  return report_;
}

GradStatus EngineCore::begin_step(Call call, std::int64_t micro_batches, double loss) {
  return errors().guarded([&] {
    const ControlExchange all = agree_on_gradient(call, micro_batches, loss);
    Step& step = step_.emplace(context_, grads_, *updater_, exchange_state_, divisor(all),
                               present_anywhere(all));
    step.reduce(groups_);
    const bool finite = std::isfinite(step.grad_norm());
    if (const std::optional<double> limit = context_.plan.clip_norm; finite && limit) {
      step.set_clip(std::min(1.0, *limit / (step.grad_norm() + 1e-6)));
    }
    return GradStatus{finite, contains(step.present(), true),
                      all.total_loss() / context_.plan.mesh.dp_size()};
  });
}

void EngineCore::apply_step(std::optional<std::size_t> optimizer) {
  errors().guarded([&] { current_step().apply(groups_, optimizer); });
}

void EngineCore::finish_step() {
  errors().require_intact();
  report_ = current_step().finish();
  has_unread_trust_ratios_ = std::isfinite(report_.grad_norm);
  reported_.state_dict_use = StateDictUse::kNone;
  if (std::isfinite(report_.grad_norm)) {
    guard_.record_clean_step();
  } else {
    guard_.record_skipped_step(report_);
  }
  const auto warn = [&](const std::string& text) {
    report_.warning += (report_.warning.empty() ? "" : ". ") + text;
  };
  if (!plan_warning_.empty()) warn(std::exchange(plan_warning_, ""));
  const bool is_replicated = updater_->state().is_replicated() && exchange_state_.is_replicated();
  if (!lone_savers_.empty() && (context_.is_pipelined() || !is_replicated)) {
    warn(concat(
        "the optimizer's state_dict() was taken or saved on ", listed("rank", lone_savers_),
        " only, but it holds ",
        "just one rank's part of the state, so the run cannot resume from it. Call opt.save(path) ",
        "on every rank, or save every rank's state_dict() to a file of its own"));
  }
}

const StepReport& EngineCore::last_step_with_trust_ratios() {
  if (std::exchange(has_unread_trust_ratios_, false)) updater_->read_trust_ratios(report_);
  return report_;
}

void EngineCore::wait_for_weight(std::size_t tensor) {
  const CurrentCall call(name_of(Call::kStep));
  errors().guarded([&] { context_.pending_weights.wait_for(context_.table.buckets_of(tensor)); });
}

void EngineCore::update_weight(std::size_t tensor) {
  errors().guarded([&] { context_.pending_weights.update(context_.table.buckets_of(tensor)); });
}

void EngineCore::wait_for_weights() {
  const CurrentCall call(name_of(Call::kStep));
  errors().guarded([&] { context_.pending_weights.wait_for_all(); });
}

std::vector<TensorView> EngineCore::full_parameters() {
  return errors().guarded([&] {
    context_.coordinator.rendezvous({.call = Call::kFullParameters});
    std::vector<TensorView> full = full_weights(context_, *updater_);
    require_state_intact(context_, updater_->state());
    return full;
  });
}

std::vector<TensorView> EngineCore::full_gradients(std::int64_t micro_batches) {
  return errors().guarded([&] {
    const ControlExchange all = agree_on_gradient(Call::kFullGradients, micro_batches);
    // As in Step::reduce(), the edits follow the exchange.
    if (context_.plan.quantizes_exchange() && !context_.plan.compressed && grads_.has_sums()) {
      grads_.sums().complete_in_pp_stage(/*across_replicas=*/true);
    }
    grads_.commit();
    auto full = context_.allocate_full(present_anywhere(all));
    grads_.sums().gather_mean(full, static_cast<float>(1 / divisor(all)));
    return full;
  });
}

MemoryUse EngineCore::memory() const {
  MemoryUse use{.weights = context_.shards.bytes(),
                .state = updater_->state().bytes() + exchange_state_.bytes(),
                .gradients = grads_.bytes(),
                .buffers = context_.buffers.bytes() + context_.shards.buffer_bytes()};
  for (const Parameter& p : context_.table.tensors()) {
    if (p.weight.data != nullptr) use.weights += p.weight.bytes();
  }
  return use;
}

std::string EngineCore::describe(const std::vector<std::string>& notes) const {
  return describe_plan(context_, *updater_, memory(), notes);
}

}  // namespace shardwise
