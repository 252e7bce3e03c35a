#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "engine/context/pending_weights.h"
#include "engine/context/weight_shards.h"
#include "engine/control/coordinator.h"

namespace shardwise {

/// A tie is this pipeline stage's copy of a TiedWeight.
struct Tie {
  /// This is its index among all of the model's tied weights.
  std::size_t number = 0;
  std::size_t tensor = 0;
  /// The holders are this rank and its peers in the other pipeline stages that have a copy.
  std::shared_ptr<Communicator> holders;
};

/// This holds what lasts as long as an engine: its plan, process groups, buffers and tensors.
struct EngineContext {
  /// Collective. Throws InvalidInput on all ranks for options that cannot be honoured.
  EngineContext(const Options& options, bool compressed, std::span<const Parameter> parameters,
                Partition model_partition, const std::shared_ptr<Communicator>& ranks,
                std::shared_ptr<ControlChannel> channel = nullptr);

  /// Returns the process group of DeviceMesh::group().
  [[nodiscard]] Communicator& group(Axes axes) const;

  /// Returns a zeroed fp32 tensor in state memory for each that is `chosen`, else an empty view.
  [[nodiscard]] std::vector<TensorView> allocate_full(const std::vector<bool>& chosen) const;

  /// Collective. Completes the `full` tensors, of which each rank has filled its own shards.
  void all_gather(std::span<const TensorView> full);

  /// Collective. Completes one `full` tensor, of which each rank has filled its own shards, or for
  /// kDp its subshards. Unlike all_gather(), it sends nothing but that tensor.
  void complete(std::size_t tensor, const TensorView& full, Axes axes) const;

  /// Collective. Gives every data-parallel rank the root's values, small tensors together.
  void broadcast_coalesced(std::span<const TensorView> tensors, int root);

  /// Collective. Does to these full tensors, by index, what the engine did to its first weights.
  void broadcast_as_weights(const FullTensors& full) const;

  /// Collective. See TensorTable::place().
  void place(const std::vector<bool>& wanted);

  /// Returns the weights of a segment of this rank's shard of `bucket`. Without an `access`, their
  /// values must not matter, and zeros stand in for those on disk.
  [[nodiscard]] TensorView weight_in(std::size_t bucket, const Segment& segment,
                                     std::optional<Access> access);

  /// Collective. The copies of each tied weight must be alike once `added` is in the table.
  void require_matching_ties(std::span<const Parameter> added) const;

  /// Collective. Gives every copy of a tied weight the first one's values.
  void broadcast_tied_weights() const;

  /// Returns whether an earlier pipeline stage has a copy of this tensor, which is the one used.
  [[nodiscard]] bool is_tied_duplicate(std::size_t tensor) const;

  [[nodiscard]] bool is_pipelined() const { return partition.pp_size > 1; }

  const Partition partition;
  const std::shared_ptr<Traffic> traffic = std::make_shared<Traffic>();
  const std::shared_ptr<Communicator> world;
  /// Other engines may send over this too, so it is not metered.
  const std::shared_ptr<Communicator> control_group;
  const std::shared_ptr<Communicator> dp_group = metered(control_group, traffic);
  const std::shared_ptr<Communicator> pp_group;
  const Plan plan;
  const std::shared_ptr<Communicator> shard_group;
  const std::shared_ptr<Communicator> replicate_group;
  const std::vector<Tie> ties;
  const std::unique_ptr<Backend> backend = plan.placement.make_backend();
  BufferPool buffers{*backend};
  TensorTable table{plan, partition};
  WeightShards shards{table, *backend, buffers, *shard_group, partition.units, plan, coordinator};
  PendingWeights pending_weights;
  Coordinator coordinator;
};

}  // namespace shardwise
