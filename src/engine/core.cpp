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
                       std::span<const std::string> host_terms)
    : space_(options, make_updater.compresses, parameters, std::move(partition), ranks) {
  raise_together(*space_.everyone, fault_of([&] { updater_ = make_updater.make(space_); }));
  enrol(std::move(groups), parameters, host_terms);
  reserve_state();
  space_.equalise_tied_weights();
  *space_.bytes_sent = 0;
}

void EngineCore::require_intact() const {
  if (failure_.empty()) return;
  throw Error(concat("this optimizer cannot go on",
                     failed_together_ ? " until it loads a checkpoint" : "",
                     ", because an earlier call failed halfway: ", failure_));
}

void EngineCore::reserve_state() {
  if (space_.plan.placement.offload != Offload::kDisk) return;
  raise_together(*space_.everyone, fault_of([&] { updater_->state().reserve(); }));
}

void EngineCore::require_state_kept() {
  if (space_.plan.placement.offload != Offload::kDisk) return;
  const std::string failure = first_fault(*space_.everyone, updater_->state().failure());
  failed_together_ = !failure.empty();
  if (failed_together_) throw Error(failure);
}

void EngineCore::reviving(const std::function<void()>& work) {
  if (!std::exchange(failed_together_, false)) return guarded(work);
  std::string failure = std::exchange(failure_, "");
  try {
    guarded(work);
  } catch (const InvalidInput&) {
    failure_ = std::move(failure);
    failed_together_ = true;
    throw;
  }
}

void EngineCore::restart(const std::vector<bool>& placed) {
  collector_.reset();
  stepped_.assign(stepped_.size(), false);
  updater_->state().forget_edits();
  space_.place(placed);
  collector_.grow();
  updater_->prepare(groups_);
}

RollCall EngineCore::meet(Header header, std::string fault) {
  if (const std::string refusal = std::exchange(refusal_, ""); fault.empty()) fault = refusal;
  const bool rewrites =
      header.call == Call::kStep || header.call == Call::kMethod || header.call == Call::kLoad;
  if (fault.empty() && rewrites && gatherer_.has_whole_units()) {
    fault = "weights cannot be stepped or loaded inside gathered() or a forward; leave it first";
  }
  header.fault = !fault.empty();
  RollCall roll = collector_.meet(header);
  header.diverged = !roll.all_equal(&Header::edits);
  Communicator& everyone = *space_.everyone;
  if (space_.is_pipelined()) roll = RollCall(everyone, header);

  if (roll.any(&Header::fatal)) {
    const std::string failure = first_fault(everyone, header.fatal ? fault : "");
    failed_together_ = true;
    throw Error(failure);
  }
  roll.require_one_call();
  if (header.diverged || roll.any(&Header::diverged)) {
    collector_.reset();
    throw InvalidInput(
        "the ranks discarded or rescaled different gradients since the last step, so all gradients "
        "were dropped. Gradients are summed across ranks during backward: call zero_grad, or clear "
        "a p.grad, on every rank at the same point");
  }
  if (roll.any(&Header::fault)) raise_together(everyone, fault);
  return roll;
}

void EngineCore::enrol(std::vector<Hyperparameters> groups, std::span<const Parameter> parameters,
                       std::span<const std::string> host_terms) {
  std::vector<std::string> terms;
  raise_together(*space_.everyone, fault_of([&] {
    terms = updater_->check(groups);
    space_.table.check(parameters, groups.size());
  }));
  for (const Parameter& p : parameters) terms.push_back(parameter_terms(p));
  for (const Unit& unit : space_.partition.units) {
    terms.push_back(concat("a unit for ", unit.name, " of ", unit.tensors.size(), " tensors"));
  }
  terms.insert(terms.end(), host_terms.begin(), host_terms.end());
  require_agreement_by_stage(space_, terms);
  if (space_.is_pipelined()) {
    require_agreement(*space_.everyone, shared_terms(*updater_, groups));
    require_alike_ties(space_, parameters);
  }

  const std::size_t known = space_.table.size();
  space_.table.enrol(parameters);
  std::vector<TensorView> fresh;
  for (const Parameter& p : space_.table.tensors().subspan(known)) fresh.push_back(p.weight);
  broadcast_tensors(*space_.world, fresh);
  space_.shards.follow_layout();

  groups_ = std::move(groups);
  present_.resize(space_.table.size());
  stepped_.resize(space_.table.size());
  collector_.grow();
  updater_->prepare(groups_);
}

void EngineCore::add_group(Hyperparameters group, std::span<const Parameter> parameters) {
  guarded([&] {
    meet({.call = Call::kAddGroup});
    std::vector<Hyperparameters> groups = groups_;
    groups.push_back(std::move(group));
    enrol(std::move(groups), parameters);
  });
}

void EngineCore::require_tensor(std::size_t tensor) const {
  if (tensor < space_.table.size()) return;
  throw InvalidInput(concat("there is no tensor ", tensor, "; there are ", space_.table.size()));
}

void EngineCore::rebind(std::size_t tensor, TensorView weight) {
  require_tensor(tensor);
  space_.table.rebind(tensor, std::move(weight));
}

void EngineCore::add_gradient(std::size_t tensor, TensorView gradient, bool given) {
  require_tensor(tensor);
  guarded([&] { collector_.add(tensor, std::move(gradient), given); });
}

void EngineCore::unfreeze(std::size_t tensor) {
  require_tensor(tensor);
  collector_.unfreeze(tensor);
}

void EngineCore::pass_over(std::size_t tensor) {
  require_tensor(tensor);
  collector_.pass_over(tensor);
}

void EngineCore::finish_backward() {
  guarded([&] { collector_.finish_backward(); });
}

void EngineCore::rescale_gradient(std::size_t tensor, float factor) {
  require_tensor(tensor);
  guarded([&] { collector_.rescale(tensor, factor); });
  // In torch the last step's gradient is still there to be zeroed.
  if (factor == 0 && stepped_[tensor]) collector_.add_zero(tensor);
}

void EngineCore::discard_gradient(std::size_t tensor) {
  require_tensor(tensor);
  guarded([&] { collector_.discard(tensor); });
  present_[tensor] = stepped_[tensor] = false;
}

void EngineCore::add_zero_gradient(std::size_t tensor) {
  require_tensor(tensor);
  collector_.add_zero(tensor);
}

void EngineCore::forget_consumed_gradients(std::span<const std::size_t> tensors) {
  for (const std::size_t tensor : tensors) stepped_.at(tensor) = false;
}

void EngineCore::edit_gradient(const std::vector<bool>& tensors,
                               const std::function<void(const CheckedGradient&)>& edit) {
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    if (!tensors[tensor]) continue;
    collector_.add_zero(tensor);
    present_[tensor] = true;
  }
  collector_.note_sums_written();
  reducer_.sum_all_kept();
  reducer_.spread();
  edit({reducer_, gradient_scale_, present_});
}

void EngineCore::discard_gradients(bool keep_zeros) {
  guarded([&] {
    const std::vector<bool> present = collector_.present();
    collector_.discard_all();
    if (!keep_zeros) present_.assign(present_.size(), false);
    for (std::size_t tensor = 0; tensor < present.size(); ++tensor) {
      stepped_[tensor] = keep_zeros && (stepped_[tensor] || present[tensor]);
      if (stepped_[tensor]) collector_.add_zero(tensor);
    }
  });
}

void EngineCore::meet_about(Call call, std::span<const std::size_t> units) {
  std::vector<std::string> terms;
  for (const std::size_t unit : units) {
    terms.push_back("the weights of " + space_.partition.units.at(unit).name + " gathered");
  }
  const RollCall roll = meet({.call = call, .settings = digest(join(terms))});
  if (!roll.all_equal(&Header::settings)) require_agreement(*space_.world, terms);
}

void EngineCore::open_units(std::span<const std::size_t> units, UnitHost& host) {
  guarded([&] {
    meet_about(Call::kOpen, units);
    gatherer_.open(units, host);
  });
}

void EngineCore::keep_units(std::span<const std::size_t> units, UnitHost& host) {
  guarded([&] {
    meet_about(Call::kKeep, units);
    gatherer_.keep(units, host);
  });
}

RollCall EngineCore::finish_gradient(Header header) {
  collector_.flush();
  std::vector<std::string> terms;
  const std::string fault = fault_of([&] {
    if (!collector_.fault().empty()) throw InvalidInput(collector_.fault());
    if (header.micro_batches < 0) {
      throw InvalidInput(concat("micro_batches must be at least 0, but is ", header.micro_batches));
    }
    if (header.call == Call::kFullGradients) return;
    terms = updater_->check(groups_);
    terms.insert(terms.end(), host_terms_.begin(), host_terms_.end());
    terms.push_back(updater_->state().history(space_.table.size()));
  });
  const int stages = space_.partition.stages;
  const std::vector<std::string> shared =
      stages > 1 ? shared_terms(*updater_, groups_) : std::vector<std::string>{};
  header.settings = digest(join(terms));
  header.shared_settings = digest(join(shared));
  header.saw_backward = std::exchange(saw_backward_, false);
  header.scaled = scaled_;
  header.state_dict_use = state_dict_use_;
  RollCall roll = meet(header, fault);
  if (!roll.all_equal(&Header::settings, stages)) require_agreement_by_stage(space_, terms);
  if (!roll.all_equal(&Header::shared_settings)) require_agreement(*space_.everyone, shared);
  if (guard_.scale() != 1 && roll.has_unscaled_loss(stages)) {
    throw InvalidInput(concat("the loss scale is ", guard_.scale(), ", but the loss was never ",
                              "scaled; call opt.scale(loss).backward(), or pass loss_scale=1 to ",
                              "shard()"));
  }
  if (roll.total_micro_batches(stages) == 0) {
    throw InvalidInput("micro_batches is 0 on every rank, so there is no mean gradient");
  }
  lone_savers_ = roll.lone_savers();
  share_tied_presence();
  return roll;
}

// A tied weight that one stage used has a gradient in all.
void EngineCore::share_tied_presence() {
  if (space_.partition.tied.empty()) return;
  std::vector<bool> used(space_.partition.tied.size());
  for (const Tie& tie : space_.ties) used[tie.number] = collector_.present()[tie.tensor];
  used = any_of_ranks(*space_.everyone, used);

  std::vector<bool> wanted(space_.table.size());
  for (const Tie& tie : space_.ties) wanted[tie.tensor] = used[tie.number];
  space_.place(wanted);
  collector_.grow();
  for (const Tie& tie : space_.ties) {
    if (used[tie.number]) collector_.add_zero(tie.tensor);
  }
}

double EngineCore::divisor(const RollCall& roll) const {
  return static_cast<double>(roll.total_micro_batches(space_.partition.stages)) * guard_.scale();
}

const StepReport& EngineCore::step(std::int64_t micro_batches) {
  if (check(Call::kStep, micro_batches).finite) update();
  finish_step();
  return report_;
}

EngineCore::Verdict EngineCore::check(Call call, std::int64_t micro_batches, double loss) {
  return guarded([&] {
    const RollCall roll =
        finish_gradient({.call = call, .micro_batches = micro_batches, .loss = loss});
    is_mean_ = updater_->wants_mean(groups_);
    reducer_.settle(is_mean_);
    const int gradients = is_mean_ ? 1 : space_.plan.mesh.groups();
    const int mine = is_mean_ ? 0 : space_.plan.mesh.group();
    GlobalCheck global = check_globally(space_, reducer_.sum_squares(is_mean_), mine, gradients,
                                        collector_.present());
    present_ = std::move(global.present);

    // Groups share the divisor equally, so that the mean of their gradients is the mean gradient
    // even if they ran different numbers of micro-batches.
    const double share = divisor(roll) / gradients;
    const double all_squares = std::reduce(global.squares.begin(), global.squares.end());
    const bool finite = std::isfinite(all_squares);
    checked_ = {};
    checked_.grad_norm = std::sqrt(finite ? global.squares[mine] : all_squares) / share;
    if (finite && space_.plan.clip_norm) {
      checked_.clip_factor = std::min(1.0, *space_.plan.clip_norm / (checked_.grad_norm + 1e-6));
    }
    gradient_scale_ = static_cast<float>(checked_.clip_factor / share);
    return Verdict{finite, std::ranges::count(present_, true) > 0,
                   roll.total_loss() / space_.plan.mesh.ranks};
  });
}

void EngineCore::update() {
  guarded([&] {
    if (is_mean_) reducer_.spread();
    updater_->prepare(groups_);
    reserve_state();
    try {
      updater_->update({reducer_, gradient_scale_, present_}, checked_);
    } catch (...) {
      failed_together_ = space_.everyone->size() == 1;
      throw;
    }
    require_state_kept();
  });
}

void EngineCore::finish_step() {
  require_intact();
  collector_.reset();
  stepped_ = present_;
  report_ = std::move(checked_);
  report_.bytes_sent = std::exchange(*space_.bytes_sent, 0);
  state_dict_use_ = StateDictUse::kNone;
  updater_->state().forget_edits();
  if (std::isfinite(report_.grad_norm)) {
    guard_.record_clean_step();
  } else {
    guard_.record_skipped_step(report_);
  }
  if (!lone_savers_.empty() && (space_.is_pipelined() || !updater_->state().is_whole())) {
    report_.warning += concat(
        report_.warning.empty() ? "" : ". ", "the optimizer's state_dict() was taken or saved on ",
        lone_savers_.size() == 1 ? "rank " : "ranks ", join(lone_savers_), " only, but it holds ",
        "just one rank's part of the state, so the run cannot resume from it. Call opt.save(path) ",
        "on every rank, or save every rank's state_dict() to a file of its own");
  }
}

std::vector<TensorView> EngineCore::full_parameters() {
  return guarded([&] {
    meet({.call = Call::kFullParameters});
    std::vector<TensorView> wholes = whole_weights(space_, *updater_);
    require_state_kept();
    return wholes;
  });
}

std::vector<TensorView> EngineCore::full_gradients(std::int64_t micro_batches) {
  return guarded([&] {
    const RollCall roll =
        finish_gradient({.call = Call::kFullGradients, .micro_batches = micro_batches});
    std::vector<TensorView> wholes =
        space_.allocate_wholes(any_of_ranks(*space_.world, collector_.present()));
    reducer_.preserving_groups([&] {
      reducer_.settle(/*across_groups=*/true);
      reducer_.spread();
      reducer_.gather(wholes, static_cast<float>(1 / divisor(roll)));
    });
    return wholes;
  });
}

MemoryUse EngineCore::memory() const {
  MemoryUse use{.weights = space_.shards.bytes(),
                .state = updater_->state().bytes(),
                .gradients = reducer_.bytes() + collector_.local_bytes(),
                .buffers = space_.staging.bytes()};
  for (const Parameter& p : space_.table.tensors()) {
    if (p.weight.data != nullptr) use.weights += p.weight.bytes();
  }
  return use;
}

std::string EngineCore::describe(const std::vector<std::string>& notes) const {
  return describe_plan(space_, *updater_, memory(), notes);
}

}  // namespace shardwise
