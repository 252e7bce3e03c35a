#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "engine/context/engine_context.h"

namespace shardwise {

/// The reduce phase: fp32 sums of the ranks' gradients, for this rank's shard of each bucket.
///
/// A round adds one micro-batch of every rank. It stays inside the shard group, so that hybrid
/// sharding crosses groups once per step. Groups of one have nothing to add up inside, so there
/// each round goes across the replicas instead, which keeps micro-batch order at stage 0; but not
/// under a compressed rule, where that is the traffic to be saved.
///
/// A gradient that nobody else can write to is *given*. On a single CPU rank, a bucket's first
/// gradients stand for its sums if all are given, which saves a pass and the sums' memory. A bucket
/// that has once needed its sums keeps no more gradients, since that would take the memory of both.
class Reducer {
 public:
  explicit Reducer(EngineContext& context) : context_(context) {}

  /// Allocates the sums of buckets that are new.
  void grow();

  /// Sends one bucket of a round. `gradients` is by tensor; one without data counts as zeros.
  void reduce(std::size_t bucket, DType wire, std::span<const TensorView> gradients,
              const std::vector<bool>& exclusive);
  void finish_round();

  /// Collective. Completes the total of this rank's part, or if not `across_replicas`, its shard
  /// group's total of its shard; for a tied weight, over all its copies. More rounds may follow.
  void reduce_across_replicas(bool across_replicas);

  /// Of what settle() completed, so that the results of the ranks, or of the shard group, add up to
  /// the whole gradient's.
  [[nodiscard]] ExactSum sum_squares(bool across_replicas) const;

  /// Collective. Gives every replica the settled parts of its whole shard.
  void all_gather_replicas();

  /// Collective, after spread(). Fills those of `wholes` that have data with the sums times
  /// `scale`.
  void gather(const std::vector<TensorView>& full, float scale) const;

  /// The sum for a segment of this rank's shard: in fp32, or a gradient that was kept.
  [[nodiscard]] TensorView sum_of(std::size_t bucket, const Segment& segment) const;

  /// All sums of a bucket. Only where no gradient is kept: on several ranks, or to be compressed.
  [[nodiscard]] const TensorView& shard(std::size_t bucket) const;

  /// Turns the gradients that were kept into sums, so that shard() has them.
  void sum_all_kept();

  /// Runs `look`, which may settle and spread, and then gives each group its own sums back.
  void preserving_replicas(const std::function<void()>& look);

  /// Multiplies each tensor's sum by its factor. A factor of 0 also clears what is not finite.
  void rescale(std::span<const float> factors);
  void clear();

  [[nodiscard]] std::int64_t bytes() const;

 private:
  struct BucketSum {
    TensorView values;
    /// Otherwise `values` is stale and stands for zeros, which saves a pass to clear it.
    bool started = false;
    bool ever_summed = false;
    /// By tensor, the gradients that stand for `values`.
    std::map<std::size_t, TensorView> aliased = {};
  };

  [[nodiscard]] Communicator& round_ranks() const;
  [[nodiscard]] TensorView subshard(std::size_t bucket) const;
  [[nodiscard]] bool can_keep() const;
  bool try_to_keep(std::size_t bucket, std::span<const TensorView> gradients,
                   const std::vector<bool>& exclusive);
  void sum_kept(std::size_t bucket);
  void reduce_ordered(std::size_t bucket, DType wire, std::span<const TensorView> gradients,
                      const TensorView& total, bool restart);
  void reduce_native(std::size_t bucket, std::span<const TensorView> gradients,
                     const TensorView& total, bool restart);
  void add_across_replicas(std::size_t bucket);
  void add_across_pp_stages();
  [[nodiscard]] bool counts_in_another_pp_stage(std::size_t bucket) const;
  void clear_other_subshards(std::size_t bucket);
  void undo_all_gather();

  EngineContext& context_;
  std::vector<BucketSum> sums_;
  bool gathered_ = false;
  bool ties_added_ = false;
  TransferWindow window_;
};

}  // namespace shardwise
