#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/context/engine_context.h"
#include "rules/base/rule.h"

namespace shardwise {

/// The fp32 copy of a 16-bit weight has this name among the rule's state arrays.
inline constexpr std::string_view kMasterName = "master";

/// This describes an array that a rule keeps, with one element for each of a weight's.
struct StateSpec {
  std::string name;
  Encoding encoding = Encoding::kFloat32;

  static std::vector<StateSpec> of(std::span<const std::string> names, int bits = 32);
};

/// A piece has the elements of one array of one tensor, from `begin` on, always as fp32.
struct StatePiece {
  std::size_t tensor = 0;
  std::string_view array;
  std::int64_t begin = 0;
  TensorView values;

  /// Returns a segment's piece of a `flat` array. If that has no data, the piece has just a size.
  static StatePiece in(const TensorView& flat, std::string_view array, const Segment& s) {
    return {s.tensor, array, s.begin,
            flat.data == nullptr ? TensorView{nullptr, s.size()} : place_of(flat, s)};
  }
};

/// A rule keeps these besides arrays and step counts, under names of its own.
using Scalars = std::map<std::string, std::vector<double>, std::less<>>;

/// Of an array, each rank holds full tensors, or its shard or subshard of every bucket.
enum class Cut : std::uint8_t { kFullTensors, kShards, kSubshards };

/// For an array that is cut by the bucket, these return this rank's range of one bucket, and its
/// segments of all.
Range held_range(const TensorTable& table, std::size_t bucket, Cut cut);
std::vector<Segment> held_segments(const TensorTable& table, Cut cut);

using StateVisitor = std::function<void(std::span<const StatePiece>)>;

/// This shows the optimizer state on this rank by tensor and logical index, however it is laid out.
/// Saving and loading need to know nothing else of it.
class OptimizerState {
 public:
  virtual ~OptimizerState() = default;

  /// Returns the state of each optimizer of a list, or else just this. Only those can say how their
  /// arrays are cut.
  virtual std::vector<OptimizerState*> members() { return {this}; }

  /// Returns every array that a tensor could have.
  [[nodiscard]] virtual std::vector<std::string_view> array_names() const = 0;

  /// Returns the arrays that the tensor has. All ranks give the same answer.
  [[nodiscard]] virtual std::vector<std::string_view> arrays_of(std::size_t tensor) const = 0;

  /// From now on the tensor, which must be placed, has the array, one of array_names().
  virtual void require(std::size_t tensor, std::string_view array) = 0;

  /// Returns this rank's elements of `array`, for tensors that have it. Offsets mean nothing.
  [[nodiscard]] virtual std::vector<Segment> held(std::string_view array) const = 0;

  [[nodiscard]] virtual Cut cut_of(std::string_view array) const = 0;

  /// Returns whether each replica has its own values in `array`, as with a compression error. After
  /// a load on another number of replicas, each gets the mean of the saved ones.
  [[nodiscard]] virtual bool is_per_replica(std::string_view /*array*/) const { return false; }

  /// The ranks for which this is true hold every element of the tensor's `array` exactly once
  /// between them; if it is per replica, once in each shard group.
  [[nodiscard]] virtual bool is_first_copy(std::size_t tensor, std::string_view array) const = 0;

  /// Returns whether elements count in the whole tensor, rather than in this rank's slice of it.
  [[nodiscard]] virtual bool joins_slices(std::size_t /*tensor*/) const { return false; }

  /// Catches up with the tensors that were placed since the last step, where that takes no
  /// settings.
  virtual void grow() {}

  /// Returns whether every rank holds all of it.
  [[nodiscard]] virtual bool is_replicated() const = 0;

  /// Returns whether another rank has a custom optimizer's state for this tensor.
  [[nodiscard]] virtual bool is_elsewhere(std::size_t /*tensor*/) const { return false; }

  /// Shows all that is held, a bounded amount at a time. Throws Error if some of it is lost. A
  /// master counts only where it rounds to its weight; elsewhere the weight does.
  virtual void visit(Access access, const StateVisitor& visitor) = 0;

  /// Collective, unless the state is replicated. Fills `full` with an array that the tensor has.
  virtual void gather(std::size_t tensor, std::string_view array, const TensorView& full) = 0;

  /// Returns the pieces that visit() shows, in order. Their values have a size, but may lack data.
  [[nodiscard]] virtual std::vector<StatePiece> pieces() const = 0;

  /// These forward to the Store, if there is one.
  virtual void reserve() {}
  [[nodiscard]] virtual std::string failure() const { return ""; }

  /// Sends all that is mapped from a file back to the disk. Throws Error if some of it is lost.
  virtual void evict() {}

  /// Frees the arrays of an engine that lives on only for its weights.
  virtual void discard() {}

  /// Collective. Call after a checkpoint's weights and state have been written.
  virtual void after_load() {}

  [[nodiscard]] virtual std::int64_t bytes() const = 0;

  /// The counts are the same on all ranks.
  virtual StepCounts& counts(std::size_t tensor) {
    if (tensor >= counts_.size()) counts_.resize(tensor + 1);
    return counts_[tensor];
  }

  /// The scalars are the same on all ranks.
  Scalars& scalars() { return scalars_; }

  /// Every rank's edits between two steps must have the same effect, however they were sent.
  /// No factor means that the array was replaced.
  void note_edit(std::size_t tensor, std::string_view array, std::optional<float> factor);
  void forget_edits() { edits_.clear(); }

  /// Call this when all of the state is replaced without communication.
  void note_load() { ++loads_; }
  [[nodiscard]] std::int64_t loads_since_step() const { return loads_; }
  void note_step() {
    forget_edits();
    loads_ = 0;
  }

  /// Returns a line for require_agreement(), which differs if only some ranks loaded or edited.
  [[nodiscard]] std::string history(std::size_t tensors);

 private:
  struct Edit {
    bool replaced = false;
    float factor = 1;
  };
  std::map<std::pair<std::size_t, std::string>, Edit> edits_;
  std::int64_t loads_ = 0;
  Scalars scalars_;
  std::vector<StepCounts> counts_;
};

/// Collective. For state on disk, these claim its space, and see that none of it was lost,
/// nor any weight.
void reserve_on_all_ranks(EngineContext& context, OptimizerState& state);
void require_state_intact(EngineContext& context, const OptimizerState& state);

}  // namespace shardwise
