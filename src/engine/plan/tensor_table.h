#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/plan/plan.h"
#include "engine/plan/splits.h"
#include "layout/layout.h"
#include "shardwise/options.h"

namespace shardwise {

/// This lists the model's tensors, and the buckets of those that are being trained. Both only ever
/// grow, so indices stay valid and no state has to move.
class TensorTable {
 public:
  explicit TensorTable(const Plan& plan)
      : TensorTable(plan, {}, {{Holders::all_ranks(plan.mesh)}}) {}
  TensorTable(const Plan& plan, const Partition& partition, Splits splits);

  /// Throws InvalidInput unless `parameters` can be registered, given the number of `groups`.
  void check(std::span<const Parameter> parameters, std::size_t groups) const;

  /// Appends each parameter, or gives a group to the known tensor of its name. `state_kinds` is
  /// indexed by group, and no bucket will mix two kinds.
  void register_parameters(std::span<const Parameter> parameters,
                           std::vector<int> state_kinds = {});

  /// Gives new buckets to the `wanted` tensors that have none yet, after which they are "placed".
  void place(const std::vector<bool>& wanted);

  /// Packs tensors into buckets, which are the same on all ranks but for the sizes of slices.
  [[nodiscard]] std::vector<Bucket> plan_buckets(std::vector<TensorExtent> tensors) const;

  /// Returns all of a parameter that must be equal on every rank, for require_agreement().
  [[nodiscard]] std::string signature(const Parameter& parameter) const;

  /// Follows a weight to new memory. Throws InvalidInput if its size, dtype or device changed.
  void rebind(std::size_t tensor, TensorView weight);

  /// Leaves the weight its size, dtype and device, but no data.
  TensorView take_weight(std::size_t tensor);

  /// Only a tensor that stage 3 shards has a unit.
  [[nodiscard]] std::optional<std::size_t> unit_of(std::size_t tensor) const;
  [[nodiscard]] std::int64_t bytes_in(const Unit& unit) const;

  /// For a tensor that is in a group, these return the number of its optimizer, and that of its
  /// group among the groups of that optimizer.
  [[nodiscard]] std::size_t optimizer_of(std::size_t tensor) const;
  [[nodiscard]] std::size_t group_in_optimizer(std::size_t tensor) const {
    return tensors_[tensor].group - first_groups_[optimizer_of(tensor)];
  }

  /// Returns whether each tensor is in a group of this optimizer, and among the `chosen`.
  [[nodiscard]] std::vector<bool> of_optimizer(std::size_t optimizer,
                                               std::vector<bool> chosen) const;

  /// The next step checks the mask. See Parameter::momentum_mask.
  void set_momentum_mask(std::size_t tensor, TensorView mask) {
    tensors_.at(tensor).momentum_mask = std::move(mask);
  }

  [[nodiscard]] std::size_t size() const { return tensors_.size(); }
  const Parameter& operator[](std::size_t tensor) const { return tensors_[tensor]; }
  /// Throws InvalidInput for an index that is out of range.
  [[nodiscard]] const Parameter& at(std::size_t tensor) const;
  [[nodiscard]] DTypes dtypes(std::size_t tensor) const {
    return DTypes::of(tensors_[tensor].weight.dtype);
  }
  [[nodiscard]] std::span<const Parameter> tensors() const { return tensors_; }

  [[nodiscard]] bool is_placed(std::size_t tensor) const { return placed_[tensor]; }
  [[nodiscard]] const std::vector<bool>& placed() const { return placed_; }
  [[nodiscard]] std::span<const Bucket> buckets() const { return buckets_; }
  [[nodiscard]] std::span<const std::size_t> buckets_of(std::size_t tensor) const {
    return buckets_of_[tensor];
  }

  /// A Parameter describes this rank's slice of a split tensor. See [Note: split tensors].
  [[nodiscard]] const Splits& splits() const { return splits_; }
  [[nodiscard]] bool has_splits() const { return !splits_.tensors.empty(); }
  [[nodiscard]] const SplitTensor* split_of(std::size_t tensor) const {
    return has_splits() ? splits_.find(tensors_[tensor].name) : nullptr;
  }
  [[nodiscard]] const Shape& whole_shape(std::size_t tensor) const;
  [[nodiscard]] std::int64_t whole_size(std::size_t tensor) const;

  /// Returns an index into Splits::holders.
  [[nodiscard]] std::size_t holders_of(std::size_t tensor) const;

  /// Returns the first rank of the stage that has this rank's slice, and reads the same data.
  [[nodiscard]] int first_with_same_data(std::size_t tensor) const;

  /// These return this rank's place among the ranks that hold the same values.
  [[nodiscard]] const DeviceMesh& mesh_of(const Bucket& bucket) const {
    return splits_.holders[bucket.holders].mesh;
  }
  [[nodiscard]] const DeviceMesh& mesh_of_tensor(std::size_t tensor) const {
    return splits_.holders[holders_of(tensor)].mesh;
  }

  /// Returns the bucket as the holders of this slice have it.
  [[nodiscard]] Bucket for_slice(const Bucket& bucket, int slice) const;

  /// These are elements of a slice, which lie in a shard and from `in_whole` on in their tensor.
  struct HeldRun {
    Segment segment;
    std::int64_t in_whole = 0;
  };

  /// Returns what `holder` has, in its shard of a bucket, of these elements of a whole tensor.
  [[nodiscard]] std::vector<HeldRun> held_by(const Holders::Member& holder, std::size_t bucket,
                                             std::size_t tensor, Range elements) const;

  /// These return the range of a bucket whose state this rank holds, and the segments in it.
  [[nodiscard]] Range shard(const Bucket& bucket) const {
    return bucket.share(mesh_of(bucket).shard_rank(), mesh_of(bucket).shard_size);
  }
  [[nodiscard]] Range shard(std::size_t bucket) const { return shard(buckets_[bucket]); }
  [[nodiscard]] std::span<const Segment> shard_segments(std::size_t bucket) const {
    return shard_segments_[bucket];
  }

  /// Returns the range within the shard whose gradient this replica reduces.
  [[nodiscard]] Range subshard(std::size_t bucket) const {
    const DeviceMesh& mesh = mesh_of(buckets_[bucket]);
    return buckets_[bucket].share(mesh.subshard_of(mesh.dp_rank()), mesh.dp_size());
  }

  /// Returns each tensor's weight where `chosen`, else an empty view.
  [[nodiscard]] std::vector<TensorView> weights(const std::vector<bool>& chosen) const;

 private:
  const Plan& plan_;
  Splits splits_;
  std::vector<int> first_groups_;
  std::vector<int> state_kinds_;
  std::map<std::size_t, std::size_t> units_;
  /// No bucket mixes tensors of two keys, and lower keys come first. The usual key is 0.
  std::map<std::size_t, std::int64_t> bucket_keys_;
  std::vector<Parameter> tensors_;
  std::map<std::string, std::size_t> by_name_;
  std::vector<bool> placed_;
  std::vector<std::vector<std::size_t>> buckets_of_;
  std::vector<Bucket> buckets_;
  std::vector<std::vector<Segment>> shard_segments_;
};

}  // namespace shardwise
