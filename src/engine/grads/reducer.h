#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/context/engine_context.h"
#include "engine/grads/bucket_sum.h"
#include "util/lists.h"

namespace shardwise {

/// Sums the ranks' gradients in fp32, for this rank's shard of each bucket.
///
/// A reduction round adds one micro-batch of every rank. It stays inside the shard group, so that
/// hybrid sharding crosses replicas once per step. A shard group of one rank has nothing to add up,
/// so there each round goes across the replicas instead, which keeps micro-batch order at stage 0.
/// A compressed rule never does that, since that is the traffic which it saves.
class Reducer {
 public:
  explicit Reducer(EngineContext& context) : context_(context) {}

  /// Allocates the sums of buckets that are new.
  void grow();

  /// Sends one bucket of a round. `gradients` is indexed by tensor.
  void reduce(std::size_t bucket, DType wire, std::span<const Gradient> gradients);
  void finish_round();

  /// Collective. Completes the sum of this rank's subshard, with all copies of a tied weight.
  /// If not `across_replicas`, each replica keeps the sum of its own. More rounds may follow.
  void complete(bool across_replicas);

  /// Sums the squares of what complete() gave this rank, so that no element counts twice.
  [[nodiscard]] ExactSum sum_squares(bool across_replicas) const;

  /// Collective. All-gathers the reduced gradient across replicas, so each has its full shard.
  void all_gather_replicas();

  /// Collective. After that, fills those of `full` that have data with the sums times `scale`.
  void gather(const std::vector<TensorView>& full, float scale) const;

  /// Collective. Does the last three in turn, but a compressed rule's replicas keep their sums.
  void gather_mean(const std::vector<TensorView>& full, float scale);

  [[nodiscard]] TensorView sum_of(std::size_t bucket, const Segment& segment) const {
    return sums_[bucket].of(segment);
  }

  /// Gradients must not be aliased, which holds on several ranks and under a compressed rule.
  [[nodiscard]] const TensorView& shard(std::size_t bucket) const { return sums_[bucket].values(); }
  void stop_aliasing();

  /// Multiplies each tensor's sum by its factor. A factor of 0 also clears what is not finite.
  void rescale(std::span<const float> factors);
  void clear();

  [[nodiscard]] std::int64_t bytes() const { return sum_over(sums_, &BucketSum::bytes); }

 private:
  [[nodiscard]] TensorView subshard(std::size_t bucket) const;
  [[nodiscard]] bool can_alias() const;
  void reduce_ordered(Communicator& ranks, const Bucket& layout, DType wire,
                      std::span<const Gradient> gradients, const Sum& target);
  void reduce_native(Communicator& ranks, const Bucket& layout, std::span<const Gradient> gradients,
                     const Sum& target);
  void add_across_replicas(std::size_t bucket);
  void add_across_pp_stages();
  [[nodiscard]] bool counts_in_another_pp_stage(std::size_t bucket) const;
  void clear_other_subshards(std::size_t bucket);
  void clear_copies();

  EngineContext& context_;
  std::vector<BucketSum> sums_;
  bool has_replicas_sums_ = false;
  bool has_ties_sums_ = false;
  TransferWindow window_;
};

}  // namespace shardwise
