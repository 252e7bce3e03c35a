#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "engine/context/engine_context.h"

namespace shardwise {

/// The frontend implements this for stage 3, since it has the memory for a unit's full weights.
class UnitMemory {
 public:
  virtual ~UnitMemory() = default;

  /// Returns the memory of the unit's tensors, in their order, allocated if it was released.
  virtual std::vector<TensorView> memory(std::size_t unit) = 0;
  virtual void release(std::size_t unit) = 0;

  /// Outside its forward and backward a unit may still be in memory, but what works must not depend
  /// on that.
  virtual void set_readable(std::size_t unit, bool readable) = 0;
};

/// Decides when a stage-3 unit is all-gathered, prefetched and released.
///
/// A unit is unsharded during its forward, from the start of its backward to the start of another
/// unit's, and while the user has it open. Calls that may gather are collective, but a rank that
/// waits in a step or a save serves the others.
class Unsharder {
 public:
  using Units = std::vector<std::size_t>;

  explicit Unsharder(EngineContext& context)
      : context_(context), states_(context.partition.units.size()) {}
  Unsharder(const Unsharder&) = delete;

  /// Set `recomputing` if this forward runs inside a backward pass, as with checkpointing.
  void enter_forward(std::size_t unit, bool recomputing, UnitMemory& memory);

  /// This and close() may run while an error is on its way up, so they raise none for a failure.
  /// If a backward pass may follow, the unit stays in memory until another needs the room.
  /// Returns the units whose forwards are still running, for enter_backward().
  Units leave_forward(std::size_t unit, bool expects_backward, UnitMemory& memory);

  /// Autograd runs later operations first, so all units that do not enclose this one are done.
  void enter_backward(std::size_t unit, const Units& enclosing, UnitMemory& memory);

  /// Releases all units but those that are open or in their forward.
  void release_idle(UnitMemory& memory);

  /// Collective. The `units` stay unsharded until close().
  void open(const Units& units, UnitMemory& memory);

  /// Collective. Gives all ranks rank 0's values of these open units.
  void keep(const Units& units, UnitMemory& memory);
  void close(const Units& units, UnitMemory& memory);

 private:
  struct State {
    /// This counts the running forwards and the open gathered() contexts.
    int pins = 0;
    bool readable = false;
  };

  struct Prefetch {
    std::size_t unit = 0;
    WeightShards::Messages messages;
  };

  /// This is a unit, and whether it was entered during a backward pass.
  using UnitPass = std::pair<std::size_t, bool>;

  [[nodiscard]] bool is_in_use(std::size_t unit) const;
  void agree_on(Call call, const Units& units);
  void unshard(Call call, UnitPass pass, UnitMemory& memory);
  [[nodiscard]] std::optional<std::size_t> predict_after(UnitPass pass);
  [[nodiscard]] bool encloses(std::size_t outer, std::size_t inner) const;
  [[nodiscard]] FullTensors memory_of(std::size_t unit, UnitMemory& memory) const;
  void update_access(std::size_t unit, UnitMemory& memory);
  void release_if_idle(std::size_t unit, UnitMemory& memory);
  void drop_prefetch();

  EngineContext& context_;
  std::vector<State> states_;
  // These hold a few units each, so the cost of entering one does not grow with the model.
  std::multiset<std::size_t> in_forward_;
  std::set<std::size_t> in_backward_;
  std::set<std::size_t>& in_memory_ = context_.shards.unsharded_units();
  std::optional<Prefetch> prefetch_;
  /// This records which unit followed each one the last time, to predict what to prefetch.
  std::map<UnitPass, std::size_t> successors_;
  std::optional<UnitPass> last_pass_;
};

}  // namespace shardwise
