#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "engine/grads/grad_reader.h"
#include "engine/stage3/unsharder.h"
#include "engine/state/checkpointable.h"
#include "engine/state/state_reader.h"
#include "engine/step.h"

namespace shardwise {

/// A frontend needs these facts about the gradient to decide how its step goes on.
struct GradStatus {
  bool finite = false;
  bool has_gradient = false;
  double mean_loss = 0;
};

/// This engine is behind both shardwise::Engine and the Python package. Every method that waits for
/// other ranks is collective.
class EngineCore final : public Checkpointable {
 public:
  /// The ranks of a pipeline stage must agree on `frontend_signature` too, or no weight changes.
  EngineCore(const UpdaterFactory& make_updater, std::span<const Parameter> parameters,
             std::vector<Hyperparameters> groups, const Options& options,
             const std::shared_ptr<Communicator>& ranks, Partition partition = {},
             std::span<const std::string> frontend_signature = {},
             std::shared_ptr<ControlChannel> channel = nullptr);

  /// At stage 3 the frontend must call this next, once it has freed the full weights, so that the
  /// two are never in memory together.
  void allocate_state();

  /// Each parameter is new, or names a known tensor that is in no group.
  void add_group(Hyperparameters group, const std::vector<Parameter>& parameters);

  /// These are checked at the next step, where every rank can learn of a mistake.
  std::vector<Hyperparameters>& groups() override { return groups_; }
  void set_frontend_signature(std::vector<std::string> lines) { signature_ = std::move(lines); }

  /// The next step warns if the ranks differ in this, unless each holds all of the state.
  void report_state_dict(StateDictUse use);

  /// The next step refuses a backward pass whose loss no pipeline stage has scaled.
  void report_scaling(bool saw_backward, bool scaled);

  GradBucketer& grads() { return grads_; }
  GradReader& grad_reader() { return grad_reader_; }
  StateReader& state_reader() { return state_reader_; }
  Unsharder& unsharder() { return unsharder_; }
  Updater& updater() { return *updater_; }

  /// This is begin_step(), then apply_step() if the gradient is finite, then finish_step().
  const StepReport& step(std::int64_t micro_batches);

  /// The first of these may lack the trust ratios, for which the second waits for a GPU.
  [[nodiscard]] const StepReport& last_step() const { return report_; }
  const StepReport& last_step_with_trust_ratios();

  /// With `overlap_step`, one of these must come between a step and any use of a weight, a save
  /// and a load included. They hold up the caller's stream on a GPU, and need no other rank.
  void wait_for_weight(std::size_t tensor);
  void wait_for_weights();

  /// Runs what the step has put off for this weight. If that is on another stream than the
  /// model's, its copies do not wait for the compute that is queued there.
  void update_weight(std::size_t tensor);

  /// A frontend that runs the optimizer itself calls these one by one. The gradient stays until
  /// finish_step(), and after more backward passes the step may begin anew.
  GradStatus begin_step(Call call, std::int64_t micro_batches, double loss = 0);
  Step& current_step() { return step_.value(); }
  void apply_step(std::optional<std::size_t> optimizer = std::nullopt);
  void finish_step();

  /// These return full fp32 tensors, or this rank's slices, by index. A tensor that is left out has
  /// no owner.
  std::vector<TensorView> full_parameters();
  std::vector<TensorView> full_gradients(std::int64_t micro_batches);

  [[nodiscard]] double loss_scale() const { return guard_.scale(); }
  [[nodiscard]] MemoryUse memory() const;
  [[nodiscard]] std::string describe(const std::vector<std::string>& notes = {}) const;

  EngineContext& context() override { return context_; }

 private:
  OptimizerState& state() override {
    context_.pending_weights.update_all();
    return updater_->state();
  }
  OptimizerState& exchange_state() override { return exchange_state_; }
  OverflowGuard& guard() override { return guard_; }
  [[nodiscard]] std::string optimizer_name() const override { return updater_->name(); }
  void check(std::span<const Hyperparameters> groups) const override {
    std::ignore = updater_->check(groups);
  }
  void restart(const std::vector<bool>& placed) override;

  void register_parameters(std::vector<Hyperparameters> groups,
                           std::span<const Parameter> parameters,
                           std::span<const std::string> frontend_signature = {});

  /// Ends all reduction rounds, and throws on all ranks unless they can form one mean gradient.
  ControlExchange agree_on_gradient(Call call, std::int64_t micro_batches, double loss = 0);
  void share_tied_presence();
  [[nodiscard]] std::vector<bool> present_anywhere(const ControlExchange& exchange) const;
  [[nodiscard]] double divisor(const ControlExchange& exchange) const;

  EngineContext context_;
  OverflowGuard guard_{context_.plan};
  ExchangeErrors exchange_errors_{context_, guard_};
  ExchangeState exchange_state_{context_, exchange_errors_};
  GradBucketer grads_{context_, exchange_errors_};
  Unsharder unsharder_{context_};
  GradReader grad_reader_{context_, grads_, guard_};
  StateReader state_reader_{*this, context_.coordinator};
  std::unique_ptr<Updater> updater_;
  std::vector<Hyperparameters> groups_;
  std::vector<std::string> signature_;
  /// The frontend has reported this for the next step.
  ControlMessage reported_;
  std::vector<std::size_t> lone_savers_;
  std::optional<Step> step_;
  StepReport report_;
  bool has_unread_trust_ratios_ = false;
  /// The first step warns of this, since the plan may not be printed.
  std::string plan_warning_ = context_.plan.exchange_warning();
};

}  // namespace shardwise
