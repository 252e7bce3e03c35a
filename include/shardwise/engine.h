#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "shardwise/error.h"
#include "shardwise/options.h"
#include "shardwise/report.h"
#include "shardwise/tensor.h"

namespace shardwise {

/// A communicator connects the data-parallel ranks. See shardwise/mpi.h.
class Communicator;
class EngineCore;

/// An engine is an optimizer sharded over data-parallel ranks, with the maths of one process.
///
/// Tensors are known by their position in `parameters`. List them in the order of the forward pass:
/// gradients are expected in the reverse order, and then travel while the backward pass goes on.
/// Use an engine from one thread at a time. Every rank must make the calls marked "collective".
class Engine {
 public:
  /// Collective. Copies rank 0's weights to all ranks. Without `ranks`, this is the only rank.
  /// `rule` is a name such as "adamw" or "lamb"; `Parameter::group` indexes `groups`.
  Engine(std::string_view rule, const std::vector<Parameter>& parameters,
         std::vector<Hyperparameters> groups, const Options& options = {},
         const std::shared_ptr<Communicator>& ranks = nullptr);
  Engine(Engine&& other) noexcept;
  Engine& operator=(Engine&& other) noexcept;
  ~Engine();

  /// Hands over one micro-batch's gradient, in the weight's dtype and multiplied by loss_scale().
  /// Its memory must stay as it is until finish_backward() or step() returns.
  void add_gradient(std::size_t tensor, TensorView gradient);

  /// Announces gradients for a tensor that was frozen. This is optional, but tensors that are
  /// announced together before a backward pass share their messages from then on.
  void unfreeze(std::size_t tensor);

  /// Ends a micro-batch. Ranks may differ in how many they run, and in which tensors they use.
  void finish_backward();

  /// While false, stages 0 and 1 add gradients up locally in fp32 and send nothing.
  void set_sync(bool sync);

  /// Forgets the gradients since the last step, on all ranks, after equally many backward passes,
  /// or on none. A step does so itself.
  void discard_gradients();

  /// Changes one setting of a group, from the next step on.
  void set(std::size_t group, const std::string& setting, double value);

  /// Collective. Updates the weights from the sum of all gradients since the last step, divided by
  /// the ranks' total of `micro_batches`.
  const StepReport& step(std::int64_t micro_batches = 1);

  /// Collective. Returns a full fp32 copy of every floating tensor, or of its master if it has one.
  [[nodiscard]] std::vector<TensorView> full_parameters();

  /// Collective. Writes all weights, state and settings, and rank 0's `extra` bytes, to a folder
  /// that every rank can reach. A checkpoint that is there stays until the new one is on the disk.
  void save(const std::filesystem::path& folder, std::string_view extra = {});

  /// Collective. Restores what save() wrote, on any ranks and with any options, drops the gradients
  /// since the last step, and returns `extra`. A checkpoint that is damaged, or is of another model
  /// or rule, throws InvalidInput on every rank and changes nothing.
  std::string load(const std::filesystem::path& folder);

  /// Returns the factor to multiply the loss by.
  [[nodiscard]] double loss_scale() const;

  [[nodiscard]] MemoryUse memory() const;

  /// Returns the resolved plan as a readable table.
  [[nodiscard]] std::string describe() const;

 private:
  /// The tests reach stage 3 through this, since it has no C++ interface.
  friend class EngineInternals;
  explicit Engine(std::unique_ptr<EngineCore> core);

  std::unique_ptr<EngineCore> core_;
};

}  // namespace shardwise
