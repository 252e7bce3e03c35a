#include "compress/compressed_updater.h"

namespace shardwise {
namespace {

/// This is Adam until the variance is frozen. Then the workers' momenta are averaged at one bit.
class OneBitAdam final : public CompressedUpdater {
 public:
  OneBitAdam(EngineContext& context, const CompressedKind& kind)
      : CompressedUpdater(context, kind, Joining::kEachTensorAlone) {}

 private:
  void compressed_step(const PassDriver& present, StepReport& report) override {
    freezes_now();
    const PassDriver messages = average_momenta(present, report, [](std::size_t) { return 1.0F; });
    messages.apply_and_all_gather([&](std::size_t t) { return passes::Incoming{adam(t), {}}; });
  }
};

}  // namespace

CompressedKind one_bit_adam() {
  return {
      .name = "onebitadam",
      .title = "1-bit Adam",
      .settings = with_adam_settings({{"freeze_step", 100'000, Domain::kCount}}),
      .schedule = {"freeze_step"},
      .state = {"exp_avg", "exp_avg_sq", "worker_error", "server_error"},
      .variance_updates =
          [](const Settings& s) { return static_cast<std::int64_t>(s["freeze_step"]); },
      .make = make_compressed<OneBitAdam>,
  };
}

}  // namespace shardwise
