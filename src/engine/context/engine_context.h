#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/backend.h"
#include "comm/communicator.h"
#include "engine/plan/partition.h"
#include "engine/plan/plan.h"
#include "engine/context/buffer_pool.h"
#include "engine/plan/tensor_table.h"
#include "engine/context/weight_shards.h"

namespace shardwise {

/// This stage's copy of a TiedWeight.
struct Tie {
  /// Among all of the model's.
  std::size_t number = 0;
  std::size_t tensor = 0;
  /// This rank, and its counterparts in the other stages that have a copy.
  std::shared_ptr<Communicator> holders;
};

/// What all phases of a step work with.
struct EngineContext {
  /// Collective. Throws InvalidInput on all ranks for options that cannot be honoured.
  EngineContext(const Options& options, bool compressed, std::span<const Parameter> parameters,
            Partition parts, std::shared_ptr<Communicator> ranks);

  /// A zeroed fp32 tensor beside the state for each that is `chosen`; for others, a view of
  /// nothing.
  [[nodiscard]] std::vector<TensorView> allocate_full(const std::vector<bool>& chosen) const;

  /// Collective. See TensorTable::place().
  void place(const std::vector<bool>& wanted);

  /// The weights of a segment of this rank's shard of `bucket`.
  [[nodiscard]] TensorView weight_in(std::size_t bucket, const Segment& segment) const;

  /// Collective. Gives every copy of a tied weight the first one's values.
  void equalise_tied_weights() const;

  /// Whether an earlier pipeline stage has a copy of this tensor, which is the one that counts.
  [[nodiscard]] bool is_later_copy(std::size_t tensor) const;

  [[nodiscard]] bool is_pipelined() const { return partition.pp_size > 1; }

  const Partition partition;
  const std::shared_ptr<std::int64_t> bytes_sent = std::make_shared<std::int64_t>();
  /// The ranks of all pipeline stages, and of this one: the mesh.
  const std::shared_ptr<Communicator> world;
  const std::shared_ptr<Communicator> dp_group;
  /// This rank's counterparts, one in each pipeline stage.
  const std::shared_ptr<Communicator> pipeline;
  const Plan plan;
  /// This rank's row and column of the mesh.
  const std::shared_ptr<Communicator> shard_group;
  const std::shared_ptr<Communicator> replicate_group;
  const std::vector<Tie> ties;
  const std::unique_ptr<Backend> backend;
  BufferPool buffers;
  TensorTable table;
  WeightShards shards;
};

}  // namespace shardwise
