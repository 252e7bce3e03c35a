#include "engine/core.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "comm/messages.h"
#include "engine/describe.h"
#include "engine/grads/global_check.h"
#include "engine/context/bucket_all_gather.h"
#include "engine/context/pipeline_agreement.h"
#include "engine/update/full_weights.h"
#include "shardwise/error.h"
#include "util/digest.h"
#include "util/text.h"

namespace shardwise {

EngineCore::EngineCore(const UpdaterFactory& make_updater, std::span<const Parameter> parameters,
                       std::vector<Hyperparameters> groups, const Options& options,
                       const std::shared_ptr<Communicator>& ranks, Partition partition,
                       std::span<const std::string> frontend_signature)
    : context_(options, make_updater.compresses, parameters, std::move(partition), ranks) {
  raise_on_all_ranks(*context_.world, invalid_input_from([&] { updater_ = make_updater.make(context_); }));
  register_parameters(std::move(groups), parameters, frontend_signature);
  reserve_state();
  context_.equalise_tied_weights();
  *context_.bytes_sent = 0;
}

void EngineCore::require_intact() const {
  if (failure_.empty()) return;
  throw Error(concat("this optimizer cannot go on",
                     failed_on_all_ranks_ ? " until it loads a checkpoint" : "",
                     ", because an earlier call failed halfway: ", failure_));
}

void EngineCore::reserve_state() {
  if (context_.plan.placement.offload != Offload::kDisk) return;
  raise_on_all_ranks(*context_.world, invalid_input_from([&] { updater_->state().reserve(); }));
}

void EngineCore::require_state_kept() {
  if (context_.plan.placement.offload != Offload::kDisk) return;
  const std::string failure = first_error(*context_.world, updater_->state().failure());
  failed_on_all_ranks_ = !failure.empty();
  if (failed_on_all_ranks_) throw Error(failure);
}

void EngineCore::reviving(const std::function<void()>& work) {
  if (!std::exchange(failed_on_all_ranks_, false)) return guarded(work);
  std::string failure = std::exchange(failure_, "");
  try {
    guarded(work);
  } catch (const InvalidInput&) {
    failure_ = std::move(failure);
    failed_on_all_ranks_ = true;
    throw;
  }
}

void EngineCore::restart(const std::vector<bool>& placed) {
  bucketer_.reset();
  stepped_.assign(stepped_.size(), false);
  updater_->state().forget_edits();
  context_.place(placed);
  bucketer_.grow();
  updater_->prepare(groups_);
}

ControlExchange EngineCore::rendezvous(ControlMessage message, std::string error_text) {
  if (const std::string refusal = std::exchange(refusal_, ""); error_text.empty()) error_text = refusal;
  const bool rewrites =
      message.call == Call::kStep || message.call == Call::kMethod || message.call == Call::kLoad;
  if (error_text.empty() && rewrites && unsharder_.has_unsharded_units()) {
    error_text = "weights cannot be stepped or loaded inside gathered() or a forward; leave it first";
  }
  message.error_text = !error_text.empty();
  ControlExchange exchange = bucketer_.rendezvous(message);
  message.diverged = !exchange.all_equal(&ControlMessage::edits);
  Communicator& world = *context_.world;
  if (context_.is_pipelined()) exchange = ControlExchange(world, message);

  if (exchange.any(&ControlMessage::fatal)) {
    const std::string failure = first_error(world, message.fatal ? error_text : "");
    failed_on_all_ranks_ = true;
    throw Error(failure);
  }
  exchange.require_one_call();
  if (message.diverged || exchange.any(&ControlMessage::diverged)) {
    bucketer_.reset();
    throw InvalidInput(
        "the ranks discarded or rescaled different gradients since the last step, so all gradients "
        "were dropped. Gradients are summed across ranks during backward: call zero_grad, or clear "
        "a p.grad, on every rank at the same point");
  }
  if (exchange.any(&ControlMessage::error_text)) raise_on_all_ranks(world, error_text);
  return exchange;
}

void EngineCore::register_parameters(std::vector<Hyperparameters> groups, std::span<const Parameter> parameters,
                       std::span<const std::string> frontend_signature) {
  std::vector<std::string> signature;
  raise_on_all_ranks(*context_.world, invalid_input_from([&] {
    signature = updater_->check(groups);
    context_.table.check(parameters, groups.size());
  }));
  for (const Parameter& p : parameters) signature.push_back(parameter_signature(p));
  for (const Unit& unit : context_.partition.units) {
    signature.push_back(concat("a unit for ", unit.name, " of ", unit.tensors.size(), " tensors"));
  }
  signature.insert(signature.end(), frontend_signature.begin(), frontend_signature.end());
  require_agreement_by_pp_stage(context_, signature);
  if (context_.is_pipelined()) {
    require_agreement(*context_.world, shared_signature(*updater_, groups));
    require_alike_ties(context_, parameters);
  }

  const std::size_t known = context_.table.size();
  context_.table.register_parameters(parameters);
  std::vector<TensorView> fresh;
  for (const Parameter& p : context_.table.tensors().subspan(known)) fresh.push_back(p.weight);
  broadcast_tensors(*context_.dp_group, fresh);
  context_.shards.follow_layout();

  groups_ = std::move(groups);
  present_.resize(context_.table.size());
  stepped_.resize(context_.table.size());
  bucketer_.grow();
  updater_->prepare(groups_);
}

void EngineCore::add_group(Hyperparameters group, std::span<const Parameter> parameters) {
  guarded([&] {
    rendezvous({.call = Call::kAddGroup});
    std::vector<Hyperparameters> groups = groups_;
    groups.push_back(std::move(group));
    register_parameters(std::move(groups), parameters);
  });
}

void EngineCore::require_tensor(std::size_t tensor) const {
  if (tensor < context_.table.size()) return;
  throw InvalidInput(concat("there is no tensor ", tensor, "; there are ", context_.table.size()));
}

void EngineCore::rebind(std::size_t tensor, TensorView weight) {
  require_tensor(tensor);
  context_.table.rebind(tensor, std::move(weight));
}

void EngineCore::add_gradient(std::size_t tensor, TensorView gradient, bool exclusive) {
  require_tensor(tensor);
  guarded([&] { bucketer_.add(tensor, std::move(gradient), exclusive); });
}

void EngineCore::unfreeze(std::size_t tensor) {
  require_tensor(tensor);
  bucketer_.unfreeze(tensor);
}

void EngineCore::mark_unused(std::size_t tensor) {
  require_tensor(tensor);
  bucketer_.mark_unused(tensor);
}

void EngineCore::finish_backward() {
  guarded([&] { bucketer_.finish_backward(); });
}

void EngineCore::rescale_gradient(std::size_t tensor, float factor) {
  require_tensor(tensor);
  guarded([&] { bucketer_.rescale(tensor, factor); });
  // In torch the last step's gradient is still there to be zeroed.
  if (factor == 0 && stepped_[tensor]) bucketer_.add_zero(tensor);
}

void EngineCore::discard_gradient(std::size_t tensor) {
  require_tensor(tensor);
  guarded([&] { bucketer_.discard(tensor); });
  present_[tensor] = stepped_[tensor] = false;
}

void EngineCore::add_zero_gradient(std::size_t tensor) {
  require_tensor(tensor);
  bucketer_.add_zero(tensor);
}

void EngineCore::forget_consumed_gradients(std::span<const std::size_t> tensors) {
  for (const std::size_t tensor : tensors) stepped_.at(tensor) = false;
}

void EngineCore::edit_gradient(const std::vector<bool>& tensors,
                               const std::function<void(const CheckedGradient&)>& edit) {
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    if (!tensors[tensor]) continue;
    bucketer_.add_zero(tensor);
    present_[tensor] = true;
  }
  bucketer_.note_sums_written();
  reducer_.sum_all_kept();
  reducer_.all_gather_replicas();
  edit({reducer_, gradient_scale_, present_});
}

void EngineCore::discard_gradients(bool keep_zeros) {
  guarded([&] {
    const std::vector<bool> present = bucketer_.present();
    bucketer_.discard_all();
    if (!keep_zeros) present_.assign(present_.size(), false);
    for (std::size_t tensor = 0; tensor < present.size(); ++tensor) {
      stepped_[tensor] = keep_zeros && (stepped_[tensor] || present[tensor]);
      if (stepped_[tensor]) bucketer_.add_zero(tensor);
    }
  });
}

void EngineCore::rendezvous_about(Call call, std::span<const std::size_t> units) {
  std::vector<std::string> signature;
  for (const std::size_t unit : units) {
    signature.push_back("the weights of " + context_.partition.units.at(unit).name + " gathered");
  }
  const ControlExchange exchange = rendezvous({.call = call, .settings = digest(join(signature))});
  if (!exchange.all_equal(&ControlMessage::settings)) require_agreement(*context_.dp_group, signature);
}

void EngineCore::open_units(std::span<const std::size_t> units, UnitMemory& memory) {
  guarded([&] {
    rendezvous_about(Call::kOpen, units);
    unsharder_.open(units, memory);
  });
}

void EngineCore::keep_units(std::span<const std::size_t> units, UnitMemory& memory) {
  guarded([&] {
    rendezvous_about(Call::kKeep, units);
    unsharder_.keep(units, memory);
  });
}

ControlExchange EngineCore::finish_gradient(ControlMessage message) {
  bucketer_.flush();
  std::vector<std::string> signature;
  const std::string error_text = invalid_input_from([&] {
    if (!bucketer_.error_text().empty()) throw InvalidInput(bucketer_.error_text());
    if (message.micro_batches < 0) {
      throw InvalidInput(concat("micro_batches must be at least 0, but is ", message.micro_batches));
    }
    if (message.call == Call::kFullGradients) return;
    signature = updater_->check(groups_);
    signature.insert(signature.end(), frontend_signature_.begin(), frontend_signature_.end());
    signature.push_back(updater_->state().history(context_.table.size()));
  });
  const int pp_size = context_.partition.pp_size;
  const std::vector<std::string> shared =
      pp_size > 1 ? shared_signature(*updater_, groups_) : std::vector<std::string>{};
  message.settings = digest(join(signature));
  message.shared_settings = digest(join(shared));
  message.saw_backward = std::exchange(saw_backward_, false);
  message.scaled = scaled_;
  message.state_dict_use = state_dict_use_;
  ControlExchange exchange = rendezvous(message, error_text);
  if (!exchange.all_equal(&ControlMessage::settings, pp_size)) require_agreement_by_pp_stage(context_, signature);
  if (!exchange.all_equal(&ControlMessage::shared_settings)) require_agreement(*context_.world, shared);
  if (guard_.scale() != 1 && exchange.has_unscaled_loss(pp_size)) {
    throw InvalidInput(concat("the loss scale is ", guard_.scale(), ", but the loss was never ",
                              "scaled; call opt.scale(loss).backward(), or pass loss_scale=1 to ",
                              "shard()"));
  }
  if (exchange.total_micro_batches(pp_size) == 0) {
    throw InvalidInput("micro_batches is 0 on every rank, so there is no mean gradient");
  }
  lone_savers_ = exchange.lone_savers();
  share_tied_presence();
  return exchange;
}

// A tied weight that one stage used has a gradient in all.
void EngineCore::share_tied_presence() {
  if (context_.partition.tied.empty()) return;
  std::vector<bool> used(context_.partition.tied.size());
  for (const Tie& tie : context_.ties) used[tie.number] = bucketer_.present()[tie.tensor];
  used = any_of_ranks(*context_.world, used);

  std::vector<bool> wanted(context_.table.size());
  for (const Tie& tie : context_.ties) wanted[tie.tensor] = used[tie.number];
  context_.place(wanted);
  bucketer_.grow();
  for (const Tie& tie : context_.ties) {
    if (used[tie.number]) bucketer_.add_zero(tie.tensor);
  }
}

double EngineCore::divisor(const ControlExchange& exchange) const {
  return static_cast<double>(exchange.total_micro_batches(context_.partition.pp_size)) * guard_.scale();
}

const StepReport& EngineCore::step(std::int64_t micro_batches) {
  if (check(Call::kStep, micro_batches).finite) update();
  finish_step();
  return report_;
}

EngineCore::GradStatus EngineCore::check(Call call, std::int64_t micro_batches, double loss) {
  return guarded([&] {
    const ControlExchange exchange =
        finish_gradient({.call = call, .micro_batches = micro_batches, .loss = loss});
    is_mean_ = updater_->wants_mean(groups_);
    reducer_.reduce_across_replicas(is_mean_);
    const int gradients = is_mean_ ? 1 : context_.plan.mesh.replicate_size;
    const int mine = is_mean_ ? 0 : context_.plan.mesh.replicate_rank();
    GlobalCheck global = check_globally(context_, reducer_.sum_squares(is_mean_), mine, gradients,
                                        bucketer_.present());
    present_ = std::move(global.present);

    // Groups share the divisor equally, so that the mean of their gradients is the mean gradient
    // even if they ran different numbers of micro-batches.
    const double share = divisor(exchange) / gradients;
    const double all_squares = std::reduce(global.squares.begin(), global.squares.end());
    const bool finite = std::isfinite(all_squares);
    checked_ = {};
    checked_.grad_norm = std::sqrt(finite ? global.squares[mine] : all_squares) / share;
    if (finite && context_.plan.clip_norm) {
      checked_.clip_factor = std::min(1.0, *context_.plan.clip_norm / (checked_.grad_norm + 1e-6));
    }
    gradient_scale_ = static_cast<float>(checked_.clip_factor / share);
    return GradStatus{finite, std::ranges::count(present_, true) > 0,
                   exchange.total_loss() / context_.plan.mesh.dp_size()};
  });
}

void EngineCore::update() {
  guarded([&] {
    if (is_mean_) reducer_.all_gather_replicas();
    updater_->prepare(groups_);
    reserve_state();
    try {
      updater_->update({reducer_, gradient_scale_, present_}, checked_);
    } catch (...) {
      failed_on_all_ranks_ = context_.world->size() == 1;
      throw;
    }
    require_state_kept();
  });
}

void EngineCore::finish_step() {
  require_intact();
  bucketer_.reset();
  stepped_ = present_;
  report_ = std::move(checked_);
  report_.bytes_sent = std::exchange(*context_.bytes_sent, 0);
  state_dict_use_ = StateDictUse::kNone;
  updater_->state().forget_edits();
  if (std::isfinite(report_.grad_norm)) {
    guard_.record_clean_step();
  } else {
    guard_.record_skipped_step(report_);
  }
  if (!lone_savers_.empty() && (context_.is_pipelined() || !updater_->state().is_whole())) {
    report_.warning += concat(
        report_.warning.empty() ? "" : ". ", "the optimizer's state_dict() was taken or saved on ",
        lone_savers_.size() == 1 ? "rank " : "ranks ", join(lone_savers_), " only, but it holds ",
        "just one rank's part of the state, so the run cannot resume from it. Call opt.save(path) ",
        "on every rank, or save every rank's state_dict() to a file of its own");
  }
}

std::vector<TensorView> EngineCore::full_parameters() {
  return guarded([&] {
    rendezvous({.call = Call::kFullParameters});
    std::vector<TensorView> full = full_weights(context_, *updater_);
    require_state_kept();
    return full;
  });
}

std::vector<TensorView> EngineCore::full_gradients(std::int64_t micro_batches) {
  return guarded([&] {
    const ControlExchange exchange =
        finish_gradient({.call = Call::kFullGradients, .micro_batches = micro_batches});
    std::vector<TensorView> full =
        context_.allocate_full(any_of_ranks(*context_.dp_group, bucketer_.present()));
    reducer_.preserving_replicas([&] {
      reducer_.reduce_across_replicas(/*across_replicas=*/true);
      reducer_.all_gather_replicas();
      reducer_.gather(full, static_cast<float>(1 / divisor(exchange)));
    });
    return full;
  });
}

MemoryUse EngineCore::memory() const {
  MemoryUse use{.weights = context_.shards.bytes(),
                .state = updater_->state().bytes(),
                .gradients = reducer_.bytes() + bucketer_.local_bytes(),
                .buffers = context_.buffers.bytes()};
  for (const Parameter& p : context_.table.tensors()) {
    if (p.weight.data != nullptr) use.weights += p.weight.bytes();
  }
  return use;
}

std::string EngineCore::describe(const std::vector<std::string>& notes) const {
  return describe_plan(context_, *updater_, memory(), notes);
}

}  // namespace shardwise
