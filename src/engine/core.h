#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/grads/grad_bucketer.h"
#include "engine/unsharder.h"
#include "engine/grads/overflow_guard.h"
#include "engine/grads/reducer.h"
#include "engine/update/updater.h"
#include "engine/context/engine_context.h"
#include "shardwise/error.h"

namespace shardwise {

/// The one engine, behind both shardwise::Engine and the Python package. It owns the order of a
/// step's phases, and sees to it that an error on one rank is an error on all.
class EngineCore {
 public:
  /// Collective. The ranks of a pipeline stage must agree on `frontend_signature` too, or no weight
  /// changes.
  EngineCore(const UpdaterFactory& make_updater, std::span<const Parameter> parameters,
             std::vector<Hyperparameters> groups, const Options& options,
             const std::shared_ptr<Communicator>& ranks, Partition partition = {},
             std::span<const std::string> frontend_signature = {});

  /// Collective. Each parameter is new, or names a known tensor that is in no group.
  void add_group(Hyperparameters group, std::span<const Parameter> parameters);

  /// For bad input that the caller found: its next collective call raises it on every rank.
  void defer_error(const std::string& error_text) {
    if (refusal_.empty()) refusal_ = error_text;
  }

  /// Checked at the next step, where every rank can learn of a mistake.
  std::vector<Hyperparameters>& groups() { return groups_; }
  void rebind(std::size_t tensor, TensorView weight);

  /// Lines on which the ranks of a pipeline stage must agree at the next step, besides the groups.
  void set_frontend_signature(std::vector<std::string> signature) { frontend_signature_ = std::move(signature); }

  /// The next step warns if the ranks differ in this, unless each holds all of the state.
  void report_state_dict(StateDictUse use) { state_dict_use_ = std::max(state_dict_use_, use); }

  // See GradBucketer.
  void add_gradient(std::size_t tensor, TensorView gradient, bool exclusive = false);
  void unfreeze(std::size_t tensor);
  void mark_unused(std::size_t tensor);
  void finish_backward();
  void set_sync(bool sync) { bucketer_.set_sync(sync); }
  void rescale_gradient(std::size_t tensor, float factor);
  void discard_gradient(std::size_t tensor);
  void report_error(const std::string& error_text) { bucketer_.report_error(error_text); }

  /// For the next check, which refuses a backward pass whose loss no pipeline stage has scaled.
  void report_scaling(bool saw_backward, bool scaled) {
    saw_backward_ = saw_backward;
    scaled_ = scaled;
  }

  /// Stage 3. Call it through guarded().
  Unsharder& unsharder() { return unsharder_; }

  /// Collective. See Unsharder.
  void open_units(std::span<const std::size_t> units, UnitMemory& memory);
  void keep_units(std::span<const std::size_t> units, UnitMemory& memory);

  /// With `keep_zeros`, the tensors that had a gradient now have one of zero, and so still decay.
  void discard_gradients(bool keep_zeros);

  /// The tensor has a gradient, if only one of zero.
  void add_zero_gradient(std::size_t tensor);

  /// The gradients that the last step consumed were cleared, so zeroing cannot bring them back.
  void forget_consumed_gradients(std::span<const std::size_t> tensors);

  /// After a check: whether each tensor has a gradient on any rank.
  [[nodiscard]] const std::vector<bool>& present() const { return present_; }

  /// Whether each tensor had a gradient at the last step, which has not been cleared since.
  [[nodiscard]] const std::vector<bool>& consumed() const { return stepped_; }

  /// Collective, after a check. Lets `edit` write the sums of `tensors`, alike on all replicas.
  void edit_gradient(const std::vector<bool>& tensors,
                     const std::function<void(const CheckedGradient&)>& edit);

  /// Collective: check(), then update() if the gradient is finite, then finish_step().
  const StepReport& step(std::int64_t micro_batches);
  [[nodiscard]] const StepReport& last_step() const { return report_; }

  // The phases one by one, for a host that runs the optimizer itself. The gradient stays, and may
  // be added to and checked again, until finish_step().
  struct GradStatus {
    bool finite = false;
    bool has_gradient = false;
    double mean_loss = 0;
  };
  GradStatus check(Call call, std::int64_t micro_batches, double loss = 0);
  void update();
  void finish_step();

  /// Collective. Whole fp32 tensors, by index; a tensor that is left out has no owner.
  std::vector<TensorView> full_parameters();
  std::vector<TensorView> full_gradients(std::int64_t micro_batches);

  [[nodiscard]] double loss_scale() const { return guard_.scale(); }
  [[nodiscard]] MemoryUse memory() const;
  [[nodiscard]] std::string describe(const std::vector<std::string>& notes = {}) const;

  // For collective operations that live outside this class.
  EngineContext& context() { return context_; }
  Updater& updater() { return *updater_; }
  OverflowGuard& guard() { return guard_; }

  /// Collective, and the start of every collective operation. Throws on all ranks if `fault` or a
  /// refusal is set on any, or if they have come for different calls.
  ControlExchange rendezvous(ControlMessage message, std::string error_text = "");

  /// Runs `work`. Bad input leaves the engine usable; after any other failure it refuses to go on.
  template <class Work>
  auto guarded(const Work& work) {
    require_intact();
    try {
      return work();
    } catch (const InvalidInput&) {
      throw;
    } catch (const NonFiniteError&) {
      throw;
    } catch (const std::exception& error) {
      failure_ = error.what();
      throw;
    }
  }

  /// As guarded(), for work that replaces all weights and state. It may also follow a failure that
  /// all ranks met together, and ends that failure if it succeeds.
  void reviving(const std::function<void()>& work);

  /// Forgets all gradients, and makes ready the state of the `placed` tensors. All ranks must.
  void restart(const std::vector<bool>& placed);

  /// Throws if an earlier call failed halfway.
  void require_intact() const;

 private:
  void register_parameters(std::vector<Hyperparameters> groups, std::span<const Parameter> parameters,
             std::span<const std::string> frontend_signature = {});
  /// Collective, for state on disk: claims its space, and sees that none of it was lost.
  void reserve_state();
  void require_state_kept();

  void require_tensor(std::size_t tensor) const;

  /// Collective. Ends all rounds.
  ControlExchange finish_gradient(ControlMessage message);
  void share_tied_presence();
  void rendezvous_about(Call call, std::span<const std::size_t> units);
  [[nodiscard]] double divisor(const ControlExchange& exchange) const;

  EngineContext context_;
  Reducer reducer_{context_};
  GradBucketer bucketer_{context_, reducer_};
  Unsharder unsharder_{context_, bucketer_};
  OverflowGuard guard_{context_.plan};
  std::unique_ptr<Updater> updater_;
  std::vector<Hyperparameters> groups_;
  std::vector<std::string> frontend_signature_;
  StateDictUse state_dict_use_ = StateDictUse::kNone;
  std::vector<int> lone_savers_;
  /// The tensors that had a gradient on any rank, at the last check and at the last step.
  std::vector<bool> present_;
  std::vector<bool> stepped_;
  /// Of the step under way, and of the last one.
  StepReport checked_;
  StepReport report_;
  bool is_mean_ = true;
  bool saw_backward_ = false;
  bool scaled_ = false;
  float gradient_scale_ = 1;
  std::string refusal_;
  std::string failure_;
  /// Every rank left the failed call at the same point, so they can still communicate.
  bool failed_on_all_ranks_ = false;
};

}  // namespace shardwise
