#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "engine/context/engine_context.h"
#include "engine/stage3/unit_memory.h"

namespace shardwise {

/// Decides when a stage-3 unit is all-gathered, prefetched, written back and released.
///
/// A unit is unsharded while a module's forward or a single operator uses it, from the start of its
/// backward to the start of another unit's, and while the user has it open. A rank may ask for any
/// unit at any time, and the others serve it. See [Note: control exchanges].
class Unsharder final : private Coordinator::Weights {
 public:
  using Units = std::vector<std::size_t>;

  explicit Unsharder(EngineContext& context);
  Unsharder(const Unsharder&) = delete;

  /// The frontend must disconnect its memory, with null, before that goes away.
  void connect(UnitMemory* memory) { memory_ = memory; }

  /// These surround a call of the model, or of a part of it. They may nest. The outermost ends by
  /// serving the ranks that have further to go, unless it is abandoned.
  void begin_forward();
  void end_forward(bool expects_backward);
  void abandon_forward();

  /// These surround all that a backward pass does with the units, recomputation included. `reached`
  /// is a digest of the units that the pass will give gradients.
  void begin_backward(std::uint64_t reached);
  void end_backward();

  /// The model has made a collective of its own in a pass. No pass is replayed from now on.
  void note_own_collectives() { has_own_collectives_ = true; }

  /// A use is `on_demand` if no hook has foreseen it. It then plays no part in prefetching.
  void enter(std::size_t unit, bool on_demand);

  /// With `stays`, the unit is in memory until another needs the room. Returns the units that are
  /// still entered, for enter_backward().
  ///
  /// This, end_forward() and close() may run while an error is on its way up, so they raise none
  /// for an earlier failure.
  Units leave(std::size_t unit, bool stays);

  /// Autograd runs later operations first, so all units that do not enclose this one are done.
  void enter_backward(std::size_t unit, const Units& enclosing);

  /// Writes the edits of all units back, but for those that are open.
  void write_back_all();

  /// Releases all units but those that are open or entered, or that the frontend still needs.
  void release_idle();

  /// Collective, after a call that has changed the shards. Updates the units that are in memory.
  void refresh();

  /// Returns whether all ranks are about to make the edit of this `description`. Each must then
  /// make it on its own pieces, and then call end_shard_edit() or require_intact().
  bool agree_on_shard_edit(const std::string& description);

  /// Collective. Throws Error on all ranks if one could not read a piece of any of the `operands`.
  void end_shard_edit(const std::vector<const Unsharder*>& operands);

  /// Returns this rank's pieces of a tensor, unless its unit has to stay in memory.
  std::optional<std::vector<Range>> idle_pieces(std::size_t tensor);

  /// Hold the view only while it is in use. See WeightShards::open_piece().
  TensorView open_piece(std::size_t tensor, Range piece, Access access) {
    return context_.shards.open_piece(tensor, piece, access);
  }

  /// Collective. See WeightShards::require_intact().
  void require_intact() { context_.shards.require_intact(); }

  /// Returns whether uses on demand have come to account for much of the traffic.
  [[nodiscard]] bool gathers_much_on_demand() const;

  /// Collective. The `units` stay unsharded until close().
  void open(const Units& units);

  /// Collective. Gives all ranks rank 0's values of these open units.
  void keep(const Units& units);
  void close(const Units& units);

 private:
  using Activity = Coordinator::Activity;

  struct State {
    /// These count the running uses, and the open gathered() contexts.
    int entered = 0;
    int opened = 0;
    bool readable = false;
    /// `reshard_after` keeps it in memory for now.
    bool is_kept = false;
    /// This is the last of the units that this one encloses, itself included.
    std::size_t last_inner = 0;
  };

  struct Prefetch {
    std::size_t unit = 0;
    WeightShards::Messages messages;
  };

  /// This is a unit, and whether it was entered during a backward pass.
  using UnitPass = std::pair<std::size_t, bool>;

  void before_exchange(ControlMessage& message) const override;
  [[nodiscard]] bool has_unit_in_use() const override;
  void serve_unit(const ControlExchange& exchange, const ControlMessage& mine) override;
  void serve_edit(const ControlExchange& exchange) override;

  [[nodiscard]] bool is_in_use(std::size_t unit) const;
  [[nodiscard]] bool is_in_pass() const;
  void agree_on(Call call, const Units& units);
  void unshard(std::size_t unit, bool on_demand, bool begins_backward);
  [[nodiscard]] std::optional<std::size_t> predict_after(UnitPass pass);
  void read_ahead_of(UnitPass pass);
  [[nodiscard]] bool encloses(std::size_t outer, std::size_t inner) const;
  [[nodiscard]] bool are_nested(std::size_t a, std::size_t b) const {
    return encloses(a, b) || encloses(b, a);
  }
  [[nodiscard]] bool needs_gather(std::size_t unit) const {
    return !in_memory_.contains(unit) && !(prefetch_ && prefetch_->unit == unit);
  }
  [[nodiscard]] FullTensors memory_of(std::size_t unit) const;
  void update_access(std::size_t unit);
  void save_edits(std::size_t unit, bool in_pass);
  void leave_backward(std::size_t unit);
  void release_if_idle(std::size_t unit);
  void release_all(bool spares_kept);
  void drop_prefetch();
  ErrorState& errors() { return context_.coordinator.errors(); }

  EngineContext& context_;
  UnitMemory* memory_ = nullptr;
  std::vector<State> states_;
  int forwards_ = 0;
  bool is_in_backward_ = false;
  /// This is a digest of the uses that a backward pass may go through. It starts anew once there
  /// have been as many backward passes as forward passes with a graph.
  std::uint64_t graph_ = 0;
  int graphs_left_ = 0;
  bool is_graph_used_ = false;
  std::uint64_t reached_ = 0;
  bool has_own_collectives_ = false;
  /// Another rank has run a pass while this one waited to make an edit.
  bool was_overtaken_ = false;
  // These hold a few units each, so the cost of entering one does not grow with the model.
  std::multiset<std::size_t> entered_;
  std::set<std::size_t> in_backward_;
  std::set<std::size_t> in_memory_;
  std::optional<Prefetch> prefetch_;
  /// This records which unit followed each one the last time, to predict what to prefetch.
  std::map<UnitPass, std::size_t> successors_;
  std::optional<UnitPass> last_pass_;
  /// These count the bytes of the units that this rank has asked for.
  std::int64_t gathered_ = 0;
  std::int64_t gathered_on_demand_ = 0;
};

}  // namespace shardwise
