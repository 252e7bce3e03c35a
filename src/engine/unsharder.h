#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "engine/grads/grad_bucketer.h"

namespace shardwise {

/// The model's side of stage 3: it has the memory in which a unit is whole.
class UnitMemory {
 public:
  virtual ~UnitMemory() = default;

  /// The memory of the unit's tensors, in their order, allocated if it was released.
  virtual std::vector<TensorView> memory(std::size_t unit) = 0;
  virtual void release(std::size_t unit) = 0;

  /// Outside its turn a unit may still be in memory, but what works must not depend on that.
  virtual void set_readable(std::size_t unit, bool readable) = 0;
};

/// Stage 3: decides when a unit is gathered, prefetched and released.
///
/// A unit is whole during its forward, from the start of its backward to the start of another
/// unit's, and while the user has it open. Calls that may gather are collective, but a rank that
/// waits in a step or a save serves the others.
class Unsharder {
 public:
  Unsharder(EngineContext& context, GradBucketer& bucketer);

  /// `recomputing` if this forward runs inside a backward pass.
  void enter_forward(std::size_t unit, bool recomputing, UnitMemory& memory);

  /// If a backward pass may follow, the unit stays in memory until another needs the room.
  /// Returns the units whose forwards are still running, for enter_backward().
  std::vector<std::size_t> leave_forward(std::size_t unit, bool expects_backward, UnitMemory& memory);

  /// Autograd runs later operations first, so all units that do not enclose this one are done.
  void enter_backward(std::size_t unit, std::span<const std::size_t> enclosing, UnitMemory& memory);

  /// Releases all units but those that are open or in their forward.
  void release_idle(UnitMemory& memory);

  /// Collective, once all ranks have agreed on `units`. They stay whole until close().
  void open(std::span<const std::size_t> units, UnitMemory& memory);

  /// Collective likewise. Rank 0's values of these open units become everyone's.
  void keep(std::span<const std::size_t> units, UnitMemory& memory);
  void close(std::span<const std::size_t> units, UnitMemory& memory);

  /// Whether a unit is in memory, where a change of the shards would not show.
  [[nodiscard]] bool has_unsharded_units() const { return !in_memory_.empty(); }

 private:
  struct State {
    /// Running forwards and open contexts.
    int pins = 0;
    bool readable = false;
  };

  struct Prefetch {
    std::size_t unit = 0;
    std::vector<WeightShards::Arrival> arrivals;
  };

  /// A unit, and whether it was entered during a backward pass.
  using UnitPass = std::pair<std::size_t, bool>;

  [[nodiscard]] bool is_in_use(std::size_t unit) const;
  void bring(Call call, UnitPass pass, UnitMemory& memory);
  [[nodiscard]] std::optional<std::size_t> predict_after(UnitPass pass);
  [[nodiscard]] bool encloses(std::size_t outer, std::size_t inner) const;
  [[nodiscard]] FullTensors memory_of(std::size_t unit, UnitMemory& memory) const;
  void update_access(std::size_t unit, UnitMemory& memory);
  void release_if_idle(std::size_t unit, UnitMemory& memory);
  void drop_prefetch();

  EngineContext& context_;
  GradBucketer& bucketer_;
  std::vector<State> states_;
  // These hold a few units each, so the cost of a turn does not grow with the model.
  std::multiset<std::size_t> in_forward_;
  std::set<std::size_t> in_backward_;
  std::set<std::size_t> in_memory_;
  std::optional<Prefetch> prefetch_;
  /// The unit that followed each turn, the last time.
  std::map<UnitPass, std::size_t> successors_;
  std::optional<UnitPass> last_pass_;
};

}  // namespace shardwise
