#include "support/any_stage_engine.h"

#include <gtest/gtest.h>

#include <numeric>

#include "api/built_in.h"
#include "engine/core.h"
#include "support/devices.h"

namespace shardwise::test {
namespace {

/// The root has the first parameter, and each further unit the next three.
std::vector<Unit> units_of(const ToyModel& model, const Options& options) {
  std::vector<Unit> units;
  for (std::size_t tensor = 0; options.stage == 3 && tensor < model.size(); ++tensor) {
    if (tensor == 0) units.push_back({"the root", {}, {}});
    if (tensor % 3 == 1) units.push_back({std::to_string(units.size()), 0, {}});
    if (model.parameters()[tensor].group != Parameter::kNoGroup)
      units.back().tensors.push_back(tensor);
  }
  return units;
}

}  // namespace

AnyStageEngine::AnyStageEngine(std::string_view rule, const ToyModel& model,
                               std::vector<Hyperparameters> groups, const Options& options,
                               const std::shared_ptr<Communicator>& ranks)
    : AnyStageEngine(built_in_updater(rule), model, std::move(groups), options, ranks) {}

AnyStageEngine::AnyStageEngine(const UpdaterFactory& updater, const ToyModel& model,
                               std::vector<Hyperparameters> groups, const Options& options,
                               const std::shared_ptr<Communicator>& ranks)
    : EngineInternals(std::make_unique<EngineCore>(updater, model.parameters(), std::move(groups),
                                                   options, ranks,
                                                   Partition{units_of(model, options), 1, {}})),
      model_(model),
      units_(units_of(model, options)) {
  if (units_.empty()) return;
  core().unsharder().connect(this);
  core().allocate_state();
}

std::vector<TensorView> AnyStageEngine::weights_of(std::size_t unit) const {
  std::vector<TensorView> weights;
  for (const std::size_t t : units_[unit].tensors) weights.push_back(model_.parameters()[t].weight);
  return weights;
}

std::vector<TensorView> AnyStageEngine::memory(std::size_t unit) {
  std::vector<TensorView> weights = weights_of(unit);
  for (const TensorView& weight : weights) {
    overwrite(weight, std::vector(weight.bytes(), std::byte{0xFF}));  // NaN in every dtype.
  }
  return weights;
}

void AnyStageEngine::add_gradients(std::size_t unit, std::int64_t micro_batch) {
  for (const std::size_t tensor : units_[unit].tensors) {
    if (!model_.parameters()[tensor].trainable) continue;
    add_gradient(tensor, model_.gradient(tensor, micro_batch, loss_scale()));
  }
}

void AnyStageEngine::backward(std::int64_t micro_batch) {
  if (units_.empty()) return model_.backward(*this, micro_batch);
  const Bits before = bits_of(model_.weights());
  Unsharder& unsharder = core().unsharder();
  unsharder.begin_forward();
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    unsharder.enter(unit, /*on_demand=*/false);
    if (unit > 0) unsharder.leave(unit, /*stays=*/true);
  }
  unsharder.leave(0, /*stays=*/true);
  unsharder.end_forward(/*expects_backward=*/true);
  unsharder.begin_backward(/*reached=*/0);
  unsharder.enter_backward(0, {});
  for (std::size_t unit = units_.size(); unit-- > 0;) {
    unsharder.enter_backward(unit, {0});
    add_gradients(unit, micro_batch);
  }
  unsharder.end_backward();
  finish_backward();
  EXPECT_TRUE(bits_of(model_.weights()) == before) << "a unit was all-gathered wrongly";
}

const StepReport& AnyStageEngine::step(std::int64_t micro_batches) {
  core().unsharder().release_idle();
  const StepReport& report = Engine::step(micro_batches);
  core().wait_for_weights();
  show_weights();
  return report;
}

std::string AnyStageEngine::load(const std::filesystem::path& folder) {
  std::string extra = Engine::load(folder);
  show_weights();
  return extra;
}

void AnyStageEngine::show_weights() {
  if (units_.empty()) return;
  Unsharder::Units all(units_.size());
  std::iota(all.begin(), all.end(), 0);
  core().unsharder().open(all);
  core().unsharder().close(all);
}

}  // namespace shardwise::test
