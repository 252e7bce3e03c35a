#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "comm/transfer_window.h"
#include "engine/context/broadcast.h"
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

  /// These return the process groups of the ranks that hold the same values as this one.
  [[nodiscard]] const HolderGroups& groups_of(const Bucket& bucket) const {
    return holder_groups[bucket.holders];
  }
  [[nodiscard]] const HolderGroups& groups_of_tensor(std::size_t tensor) const {
    return holder_groups[table.holders_of(tensor)];
  }
  [[nodiscard]] BucketAllGather all_gather_of(const Bucket& bucket) {
    return {*backend, buffers, *groups_of(bucket).shard};
  }

  /// Returns a zeroed fp32 tensor in state memory for each that is `chosen`, else an empty view.
  [[nodiscard]] std::vector<TensorView> allocate_full(const std::vector<bool>& chosen) const;

  /// Collective. Completes the `full` tensors, of which each rank has filled its own shards.
  void all_gather(std::span<const TensorView> full);

  /// Collective. Completes one `full` tensor, of which each rank has filled its own shards, or for
  /// kDp its subshards. Unlike all_gather(), it sends nothing but that tensor.
  void complete(std::size_t tensor, const TensorView& full, Axes axes) const;

  /// Collective. Returns the whole tensor, of which each rank has given its slice.
  [[nodiscard]] TensorView join_slices(std::size_t tensor, const TensorView& slice) const;

  /// Returns the copies that fill `to` with this rank's elements from `begin` on.
  [[nodiscard]] std::vector<Copy> copies_from_whole(std::size_t tensor, const TensorView& whole,
                                                    std::int64_t begin, const TensorView& to) const;

  /// Collective. Gives each of these full tensors the values of its first holder.
  void broadcast_among_holders(const FullTensors& full) const;

  /// Collective. Gives every data-parallel rank the root's values, small tensors together.
  void broadcast_coalesced(std::span<const TensorView> tensors, int root);

  /// Collective. Does to these full tensors, by index, what the engine did to its first weights.
  void broadcast_as_weights(const FullTensors& full) const;

  /// Collective. See TensorTable::place().
  void place(const std::vector<bool>& wanted);

  /// Returns the weights of a segment of this rank's shard of `bucket`.
  [[nodiscard]] TensorView weight_in(std::size_t bucket, const Segment& segment, Access access);

  /// Collective. The copies of each tied weight must be alike once `added` is in the table.
  void require_matching_ties(std::span<const Parameter> added) const;

  /// Collective. Gives every copy of a tied weight the first one's values.
  void broadcast_tied_weights();

  /// Returns whether an earlier pipeline stage has a copy of this tensor, which is the one used.
  [[nodiscard]] bool is_tied_duplicate(std::size_t tensor) const;

  [[nodiscard]] bool is_pipelined() const { return partition.pp_size > 1; }

  const Partition partition;
  const std::shared_ptr<Traffic> traffic = std::make_shared<Traffic>();
  const std::shared_ptr<Communicator> world;
  /// Other engines may send over this too, so it is not metered.
  const std::shared_ptr<Communicator> control_group;
  /// This has all ranks of the pipeline stage, tensor-parallel ones too.
  const std::shared_ptr<Communicator> dp_group = metered(control_group, traffic);
  const std::shared_ptr<Communicator> pp_group;
  const Plan plan;
  TensorTable table;
  /// This is indexed like Splits::holders. The next two are those of unsplit tensors.
  const std::vector<HolderGroups> holder_groups;
  const std::shared_ptr<Communicator> shard_group = holder_groups.front().shard;
  const std::shared_ptr<Communicator> replicate_group = holder_groups.front().replicate;
  const std::vector<Tie> ties;
  const std::unique_ptr<Backend> backend = plan.placement.make_backend();
  BufferPool buffers{*backend};
  WeightShards shards{table, *backend, buffers, holder_groups, partition.units, plan, coordinator};
  PendingWeights pending_weights;
  Coordinator coordinator;
};

}  // namespace shardwise
