#include <algorithm>

#include "compress/compressed_updater.h"
#include "util/lists.h"

namespace shardwise {
namespace {

/// Returns 1, doubled once for every `period` of `count`.
std::int64_t doubling(std::int64_t count, std::int64_t period) {
  return std::int64_t{1} << std::min(count / period, std::int64_t{62});
}

std::int64_t count_variance_updates(const Settings& s) {
  const auto last = static_cast<std::int64_t>(s["var_freeze_step"]) + 1;
  const auto period = static_cast<std::int64_t>(s["var_update_scaler"]);
  std::int64_t updates = 0;
  // Each iteration counts the multiples of one interval, up to the next doubling.
  for (std::int64_t step = 0, interval = 1;; interval *= 2) {
    const std::int64_t available = last / interval - step / interval;
    if (available < period) return updates + available;
    updates += period;
    step = (step / interval + period) * interval;
  }
}

/// At first the variance is updated at ever longer intervals, and gradients are compressed between
/// them. Once it is frozen, workers step on their own and average their drift, ever more rarely.
class ZeroOneAdam final : public CompressedUpdater {
 public:
  ZeroOneAdam(EngineContext& context, const CompressedKind& kind)
      : CompressedUpdater(context, kind, Joining::kEachTensorAlone) {}

  bool has_exact_steps_left() override { return !steps_locally(); }

 private:
  /// This adds up the learning rates of the tensor's local steps since the last synchronisation.
  double& rate_sum(std::size_t tensor) { return number_of(tensor, "rate_sum"); }

  bool steps_locally() { return is_frozen(/*delay=*/1); }

  bool is_exact() override {
    return !steps_locally() &&
           step() % doubling(variance_updates(), schedule("var_update_scaler")) == 0;
  }

  void compressed_step(const PassDriver& present, StepReport& report) override {
    if (steps_locally()) return local_step(present, report);
    // Late gradients need no warning yet, since a later update of the variance may include them.
    std::ignore = present.measure([&](std::size_t t) { return passes::Outgoing{adam(t), {}}; });
    const PassDriver messages = present.on_messages();
    compress(messages, report);
    messages.apply_and_all_gather([&](std::size_t t) {
      return passes::Incoming{adam(t), adam(t).moments.mean};
    });
  }

  void local_step(const PassDriver& present, StepReport& report) {
    require_everywhere(StateMask().set(passes::kAgreed).set(passes::kDrift));
    if (freezes_now()) forget_errors();  // They were errors of gradients, not of drifts.

    const auto local = [&](std::size_t t) { return passes::LocalStep{adam(t), rate_sum(t) > 0}; };
    warn_of(present.measure(local), report);

    const std::int64_t since = step() - static_cast<std::int64_t>(number("frozen_from"));
    const std::int64_t interval =
        std::min(schedule("local_step_clipper"), doubling(since, schedule("local_step_scaler")));
    const bool synchronises = step() % interval == 0;
    if (synchronises) {
      present.apply(local);
    } else {
      present.apply_and_all_gather(local);
    }
    for (const std::size_t tensor : where(present.chosen())) rate_sum(tensor) += adam(tensor).rate;
    report.phase = "local";
    if (synchronises) synchronise(present.gradients(), report);
  }

  /// A tensor that has stepped at rate 0 only, or not at all, has not moved, and is left out.
  std::vector<bool> drifted() {
    std::vector<bool> tensors = table().placed();
    for (const std::size_t tensor : where(tensors)) tensors[tensor] = rate_sum(tensor) > 0;
    return tensors;
  }

  void synchronise(const Reducer& memory, StepReport& report) {
    const PassDriver messages = driver(&memory, drifted());
    std::ignore = messages.measure([&](std::size_t t) { return passes::OutgoingDrift{adam(t)}; });
    compress(messages, report);
    messages.apply_and_all_gather([&](std::size_t t) {
      return passes::IncomingDrift{adam(t), static_cast<float>(rate_sum(t))};
    });
    for (const std::size_t tensor : where(messages.chosen())) rate_sum(tensor) = 0;
  }

  [[nodiscard]] bool is_per_replica(std::string_view array) const override {
    return array == "exp_avg" || array == "drift" || CompressedUpdater::is_per_replica(array);
  }

  /// A checkpoint has one worker's weights only.
  void after_load() override {
    require_where(drifted(), StateMask().set(passes::kAgreed).set(passes::kDrift));
    driver(nullptr, drifted()).apply_and_all_gather([](std::size_t) { return passes::Resume{}; });
  }
};

}  // namespace

CompressedKind zero_one_adam() {
  return {
      .name = "zerooneadam",
      .title = "0/1 Adam",
      .settings = with_adam_settings({
          {"var_freeze_step", 100'000, Domain::kCount},
          {"var_update_scaler", 16, Domain::kCount},
          {"local_step_scaler", 32'678, Domain::kCount},  // As published, and not 32,768.
          {"local_step_clipper", 16, Domain::kCount},
      }),
      .schedule = {"var_freeze_step", "var_update_scaler", "local_step_scaler",
                   "local_step_clipper"},
      .state = {"exp_avg", "exp_avg_sq", "worker_error", "server_error", "agreed_weight", "drift"},
      .variance_updates = count_variance_updates,
      .make = make_compressed<ZeroOneAdam>,
  };
}

}  // namespace shardwise
