#pragma once

#include "engine/core.h"
#include "support/toy_model.h"

namespace shardwise {

class EngineInternals : public Engine {
 protected:
  explicit EngineInternals(std::unique_ptr<EngineCore> core) : Engine(std::move(core)) {}
  EngineCore& core() { return *core_; }
};

}  // namespace shardwise

namespace shardwise::test {

/// An Engine for a toy model that also takes stage 3, where it plays PyTorch's module hooks.
/// After a step or a load, the model shows the full weights at every stage.
class AnyStageEngine : public EngineInternals, private UnitMemory {
 public:
  AnyStageEngine(std::string_view rule, const ToyModel& model, std::vector<Hyperparameters> groups,
                 const Options& options, const std::shared_ptr<Communicator>& ranks);
  AnyStageEngine(const UpdaterFactory& updater, const ToyModel& model,
                 std::vector<Hyperparameters> groups, const Options& options,
                 const std::shared_ptr<Communicator>& ranks);

  /// A forward and a backward pass over the trainable tensors.
  void backward(std::int64_t micro_batch);

  const StepReport& step(std::int64_t micro_batches = 1);
  std::string load(const std::filesystem::path& folder);

 private:
  std::vector<TensorView> memory(std::size_t unit) override;
  bool release(std::size_t /*unit*/) override { return true; }

  [[nodiscard]] std::vector<TensorView> weights_of(std::size_t unit) const;
  void add_gradients(std::size_t unit, std::int64_t micro_batch);
  void show_weights();

  ToyModel model_;
  std::vector<Unit> units_;
};

}  // namespace shardwise::test
