#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "engine/context/bucket_all_gather.h"
#include "engine/plan/tensor_table.h"

namespace shardwise {

/// This maps a tensor's index to its full values.
using FullTensors = std::map<std::size_t, TensorView>;

/// A piece has a weight's elements from `begin` on.
struct WeightPiece {
  std::int64_t begin = 0;
  TensorView values;
};

/// This holds this rank's shards of the units' weights, at stage 3.
///
/// A trained tensor is cut as its gradient is, so an update needs no communication. Frozen ones lie
/// in buckets that the rest of the engine does not know of, and move when they are placed. They are
/// cut as if they were trained, so a model and its running average have the same pieces.
class WeightShards {
 public:
  using Messages = std::vector<BucketAllGather::Message>;

  WeightShards(TensorTable& table, Backend& backend, BufferPool& buffers, Communicator& shard_group,
               std::span<const Unit> units, const Plan& plan)
      : table_(table),
        backend_(backend),
        all_gather_(backend, buffers, shard_group),
        shard_group_(shard_group),
        units_(units),
        plan_(plan) {}

  /// Collective. Call this whenever the table has placed tensors. The first call takes the weights
  /// over from the table; those without data start as zeros.
  void follow_layout();

  /// Returns this rank's shard of a bucket of the table. It has no data if that is not sharded.
  [[nodiscard]] TensorView shard(std::size_t bucket) const;

  [[nodiscard]] std::vector<WeightPiece> pieces_of(std::size_t tensor) const;

  /// Returns the buckets of all units, those of frozen tensors included.
  [[nodiscard]] std::vector<Bucket> layouts() const;

  /// Collective. Fills `full`, which may lack any of the unit's tensors.
  void all_gather(std::size_t unit, const FullTensors& full);

  /// Collective. These are the halves of all_gather(), for a unit that has no memory yet.
  [[nodiscard]] Messages start_all_gather(std::size_t unit);
  void finish_all_gather(Messages& messages, const FullTensors& full);

  /// Takes this rank's shards from `full`.
  void keep(std::size_t unit, const FullTensors& full);

  [[nodiscard]] std::span<const Unit> units() const { return units_; }

  /// Collective. Returns the unit's weights, in new memory.
  [[nodiscard]] FullTensors copy_of(std::size_t unit);

  /// The version grows whenever anything but a step may have changed the weights.
  [[nodiscard]] std::int64_t version() const { return version_; }
  void note_edit() { ++version_; }

  [[nodiscard]] std::int64_t bytes() const;

 private:
  struct Shard {
    Bucket layout;
    TensorView values;
  };

  [[nodiscard]] Range mine(const Bucket& layout) const {
    return layout.share(shard_group_.rank(), shard_group_.size());
  }
  void lay_out(std::size_t unit);

  TensorTable& table_;
  Backend& backend_;
  BucketAllGather all_gather_;
  Communicator& shard_group_;
  std::span<const Unit> units_;
  const Plan& plan_;
  /// This is indexed by unit, and is empty until the first follow_layout().
  std::vector<std::vector<Shard>> shards_;
  std::map<std::size_t, TensorView> bucket_shards_;
  std::int64_t version_ = 0;
};

}  // namespace shardwise
