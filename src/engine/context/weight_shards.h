#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "engine/plan/partition.h"
#include "engine/context/buffer_pool.h"
#include "engine/plan/tensor_table.h"

namespace shardwise {

/// Whole tensors, by index.
using FullTensors = std::map<std::size_t, TensorView>;

/// Elements of a weight, from `begin` on.
struct WeightPiece {
  std::int64_t begin = 0;
  TensorView values;
};

/// Stage 3: this rank's shards of the units' weights.
///
/// A trained tensor is cut as its gradient is, so an update needs no communication. Frozen ones lie
/// in buckets that the rest of the engine does not know of, and move when they are placed.
class WeightShards {
 public:
  /// One bucket on its way to this rank.
  struct Arrival {
    Bucket layout;
    TensorView message;
    Pending transfer;
  };

  WeightShards(const Plan& plan, TensorTable& table, Backend& backend, BufferPool& buffers,
               Communicator& shard_group, std::span<const Unit> units);

  /// Collective, whenever the table has placed tensors. The first call takes the weights over from
  /// the table; those without data start as zeros.
  void follow_layout();

  /// This rank's shard of one of the table's buckets. No data if its tensors stay whole.
  [[nodiscard]] TensorView shard(std::size_t bucket) const;

  [[nodiscard]] std::vector<WeightPiece> pieces_of(std::size_t tensor) const;

  /// The buckets of all units, those of frozen tensors included.
  [[nodiscard]] std::vector<Bucket> layouts() const;

  /// Collective. Fills `wholes`, which may lack any of the unit's tensors, through a few buffers.
  void gather(std::size_t unit, const FullTensors& full);

  /// Collective. The first half of gather(), for a unit that has no memory yet.
  [[nodiscard]] std::vector<Arrival> start_gather(std::size_t unit);
  void finish_gather(const std::vector<Arrival>& arrivals, const FullTensors& full);

  /// Takes this rank's shards from `wholes`.
  void keep(std::size_t unit, const FullTensors& full);

  /// Collective. The unit's weights, in new memory.
  [[nodiscard]] FullTensors copy_of(std::size_t unit);

  /// Grows whenever weights may have changed by other means than a step.
  [[nodiscard]] std::int64_t version() const { return version_; }
  void note_edit() { ++version_; }

  [[nodiscard]] std::int64_t bytes() const;

 private:
  struct Shard {
    Bucket layout;
    TensorView values;
  };

  [[nodiscard]] Range mine(const Bucket& layout) const;
  [[nodiscard]] Shard make_shard(Bucket layout);
  [[nodiscard]] Arrival start(const Shard& shard);
  void unpack(const Bucket& layout, const TensorView& message, const FullTensors& full);
  void lay_out(std::size_t unit);

  const Plan& plan_;
  TensorTable& table_;
  Backend& backend_;
  BufferPool& buffers_;
  Communicator& shard_group_;
  std::span<const Unit> units_;
  /// By unit; empty until the first follow_layout().
  std::vector<std::vector<Shard>> shards_;
  std::map<std::size_t, TensorView> bucket_shards_;
  std::int64_t version_ = 0;
};

}  // namespace shardwise
