#pragma once

#include <array>
#include <string>
#include <vector>

#include "engine/context/engine_context.h"
#include "engine/grads/overflow_guard.h"
#include "engine/state/exchange_state.h"

namespace shardwise {

/// Saving and loading see an engine only through this interface.
class Checkpointable {
 public:
  virtual ~Checkpointable() = default;

  virtual EngineContext& context() = 0;
  virtual OptimizerState& state() = 0;
  virtual OptimizerState& exchange_state() = 0;
  virtual OverflowGuard& guard() = 0;
  virtual std::vector<Hyperparameters>& groups() = 0;
  [[nodiscard]] virtual std::string optimizer_name() const = 0;

  /// Throws InvalidInput unless the optimizer can run with `groups`.
  virtual void check(std::span<const Hyperparameters> groups) const = 0;

  /// Collective. Forgets all gradients, and makes ready the state of the `placed` tensors.
  virtual void restart(const std::vector<bool>& placed) = 0;

  /// These return all that has arrays to save, and the one that an array belongs to.
  std::array<OptimizerState*, 2> all_state() { return {&state(), &exchange_state()}; }
  OptimizerState& state_with(std::string_view array) {
    return is_exchange_error(array) ? exchange_state() : state();
  }

  ErrorState& errors() { return context().coordinator.errors(); }
};

}  // namespace shardwise
