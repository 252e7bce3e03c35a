#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "comm/communicator.h"
#include "layout/device_mesh.h"
#include "util/lists.h"

namespace shardwise {

/// A call says why a rank has entered a control exchange.
enum class Call : std::uint8_t {
  kRound,
  /// This rank's round goes on, and the buckets that all ranks have ready can leave.
  kReady,
  /// At stage 3, this rank needs a unit: in a forward pass, in a backward pass, or outside both.
  kForward,
  kBackward,
  kUse,
  /// This rank has changed a unit's full weights, or is about to change its shards.
  kEdit,
  kShardEdit,
  /// This rank's pass needs no more units, but another's may.
  kEndOfPass,
  /// This rank's backward pass is over, but another's may need more rounds.
  kEndOfBackward,
  /// This rank asks for something that others hold. They need not make the same call.
  kRead,
  /// This rank waits in a call of another engine, or has closed this one.
  kElsewhere,
  kClosed,
  /// From here on, all ranks must make the same call.
  kStep,
  kFullGradients,
  kFullParameters,
  kAddGroup,
  kMethod,
  kEndOfCustomStep,
  kSave,
  kLoad,
  kOpen,
  kKeep,
};

/// This is what a rank asks for with Call::kRead.
struct Read {
  enum class Kind : std::uint8_t {
    /// The squares of every gradient's sum, which no edit affects.
    kSquares,
    /// Every gradient's norm of this `order`, after the edits of the rank that asks.
    kNorms,
    kGradient,
    /// The state array of this `number`.
    kState,
    /// All that the custom optimizer of this `number` holds on `owner`.
    kCustomState,
  };

  Kind kind = Kind::kSquares;
  std::size_t tensor = 0;
  std::size_t number = 0;
  int owner = 0;
  float order = 2;

  bool operator==(const Read&) const = default;
};

/// This says how far the frontend has taken this rank's state_dict since the last step.
enum class StateDictUse : std::uint8_t { kNone, kTaken, kPickled };

inline constexpr std::size_t kNoUnit = -1;

/// Ranks exchange these before every reduction round and every collective call.
struct ControlMessage {
  Call call = Call::kRound;
  /// This rank is inside a forward or backward pass.
  bool in_pass = false;
  /// This rank has been in one since the last call that all ranks must make.
  bool has_run_pass = false;
  /// This rank is at the end of one pass, and will be back for a backward pass.
  bool expects_backward = false;
  /// This rank's backward pass needs nothing after this turn.
  bool ends_backward = false;
  /// This rank has gradients of a round that has not ended.
  bool is_in_round = false;
  /// This rank has wanted something else than the pass that was just replayed.
  bool left_replay = false;
  /// The model makes collectives of its own, in which a rank could wait for one that left a replay.
  bool has_own_collectives = false;
  /// This rank has full weights that must follow a change of the shards.
  bool has_full_weights = false;
  /// This round carries local fp32 sums, so every rank must send fp32.
  bool sends_fp32 = false;
  /// A tensor that was frozen needs a place in the layout.
  bool unfreezing = false;
  /// This rank's latest backward pass was under no_sync, so another is to come.
  bool unsynced = false;
  /// Every placed tensor has a gradient on this rank.
  bool has_all_gradients = false;
  /// A gradient is to be clamped, for which the replicas must add up their sums.
  bool clamps = false;
  /// This rank has bad input to report.
  bool has_error = false;
  /// That error struck halfway through an update.
  bool fatal = false;
  /// A custom optimizer cleared or changed a gradient that it was given.
  bool changed_gradients = false;
  StateDictUse state_dict_use = StateDictUse::kNone;
  /// The ranks of this pipeline stage differ in `edits`.
  bool diverged = false;
  /// This rank ran a backward pass, and it multiplied a loss by the loss scale.
  bool saw_backward = false;
  bool scaled = false;
  /// On entering a unit, a rank says whether it lacks the weights, which unit it expects next, and
  /// for how many buckets it has all gradients. Of two units, the lower `order` comes first.
  bool wants_unit = false;
  std::uint32_t engine = 0;
  std::uint32_t order = 0;
  std::size_t unit = kNoUnit;
  std::size_t prefetch = kNoUnit;
  std::size_t ready_buckets = 0;
  std::int64_t micro_batches = 0;
  /// This rank's closure returned this loss.
  double loss = 0;
  /// These are digests of the call's arguments and settings, of the settings that all pipeline
  /// stages share, of what was done to the gradients since the last step, and of which tensors have
  /// one. In a backward pass, the settings stand for its graph.
  std::uint64_t settings = 0;
  std::uint64_t shared_settings = 0;
  std::uint64_t edits = 0;
  std::uint64_t present = 0;
  Read read = {};

  [[nodiscard]] bool is_at_unit() const {
    return call == Call::kForward || call == Call::kBackward || call == Call::kUse;
  }
  [[nodiscard]] bool is_at_end() const {
    return call == Call::kEndOfPass || call == Call::kEndOfBackward;
  }
};

/// Returns what messages call it, such as "step".
std::string_view name_of(Call call);

/// This holds every rank's message of one exchange.
class ControlExchange {
 public:
  /// Collective. Starts the exchange, and returns a function that waits for it.
  static std::function<ControlExchange()> start(Communicator& ranks, const ControlMessage& mine);

  /// Collective.
  ControlExchange(Communicator& ranks, const ControlMessage& mine)
      : ControlExchange(start(ranks, mine)()) {}

  /// If all ranks have sent the same, one message can stand for them.
  explicit ControlExchange(std::vector<ControlMessage> messages);

  [[nodiscard]] bool any(auto test) const { return std::ranges::any_of(messages_, test); }
  [[nodiscard]] bool all(auto test) const { return std::ranges::all_of(messages_, test); }
  [[nodiscard]] bool has(Call call) const;
  [[nodiscard]] bool is_of_one_engine() const;

  /// Returns the message that all ranks serve now. See [Note: whose turn it is].
  [[nodiscard]] const ControlMessage& turn() const { return messages_[turn_]; }
  [[nodiscard]] int rank_in_turn() const { return static_cast<int>(turn_); }

  /// Returns whether the rank that sent `message` is done with its pass. As under DDP, a
  /// synchronised backward pass lasts until no rank is under no_sync any more.
  [[nodiscard]] bool ends(const ControlMessage& message) const;

  /// Ranks are compared only within their pipeline stage.
  [[nodiscard]] bool all_equal(std::uint64_t ControlMessage::*field, int pp_size = 1) const;

  /// Returns the data-parallel ranks' total. Throws InvalidInput unless all pipeline stages have
  /// the same, and so do the ranks that read the same data.
  [[nodiscard]] std::int64_t total_micro_batches(const DeviceMesh& mesh) const;
  [[nodiscard]] double total_loss() const { return sum_over(messages_, &ControlMessage::loss); }

  /// Returns whether a rank ran a backward pass whose loss no rank of its pipeline has scaled.
  [[nodiscard]] bool has_unscaled_loss(int pp_size) const;

  /// Returns the ranks that did more with their state_dict than some other rank.
  [[nodiscard]] std::vector<std::size_t> lone_savers() const;

  /// Returns how many buckets every rank could send.
  [[nodiscard]] std::size_t ready_buckets() const;

  /// Throws InvalidInput, naming two ranks and their calls, unless all came for the same.
  void require_one_call() const;

 private:
  [[nodiscard]] std::size_t choose_turn() const;

  std::vector<ControlMessage> messages_;
  bool has_passes_ = false;
  std::size_t turn_ = 0;
};

}  // namespace shardwise
