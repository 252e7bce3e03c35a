#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/context/engine_context.h"
#include "engine/grads/bucket_sum.h"
#include "engine/grads/exchange_errors.h"
#include "engine/grads/grad_edits.h"
#include "util/lists.h"

namespace shardwise {

/// Sums the ranks' gradients in fp32, for this rank's shard of each bucket.
///
/// A reduction round adds one micro-batch of every rank. It stays inside the shard group, so that
/// hybrid sharding crosses replicas once per step. A shard group of one rank has nothing to add up,
/// so there each round goes across the replicas instead, which keeps micro-batch order at stage 0.
/// A compressed rule never does that, since that is the traffic which it saves. Nor do fewer
/// `exchange_bits`, with which completing the sums leaves every replica with all of its shard.
class Reducer {
 public:
  Reducer(EngineContext& context, ExchangeErrors& errors) : context_(context), errors_(errors) {}

  /// Allocates the sums of buckets that are new.
  void grow();

  /// Sends one bucket of a round. `gradients` is indexed by tensor.
  void reduce(std::size_t bucket, DType wire, std::span<const Gradient> gradients);
  void finish_round();

  /// Collective. Completes the sum of this rank's subshard, with all copies of a tied weight.
  /// If not `across_replicas`, each replica keeps the sum of its own. More rounds may follow.
  void complete(bool across_replicas);

  /// Collective in this pipeline stage. Does that but for the tied weights, unless it is done.
  void complete_in_pp_stage(bool across_replicas);

  /// These are some elements of a tensor's sum, from `begin` on.
  struct Piece {
    std::size_t tensor = 0;
    std::int64_t begin = 0;
    TensorView values;
  };

  /// Returns what complete() gave this rank, so that no element counts twice.
  [[nodiscard]] std::vector<Piece> pieces(bool across_replicas) const;
  [[nodiscard]] std::vector<Piece> pieces_of(std::size_t tensor) const;

  /// Returns each tensor's squares among those pieces.
  [[nodiscard]] std::vector<ExactSum> own_squares(bool across_replicas) const;

  /// Collective in this pipeline stage, unless it is known. Returns each tensor's squares over all
  /// ranks, once the sums are complete across the replicas.
  const std::vector<ExactSum>& all_squares();

  /// This keeps what others have worked out from the sums. It is forgotten when they change, which
  /// happens on all ranks at once.
  struct Known {
    /// These are each tensor's squares, over all ranks of the pipeline stage.
    std::optional<std::vector<ExactSum>> squares;
    /// Each tensor has this norm for this term.
    std::vector<std::pair<NormTerm, double>> norms;
  };
  Known& known() { return known_; }

  /// Collective. All-gathers the reduced gradient across replicas, so each has its full shard.
  void all_gather_replicas();

  /// Collective. After that, fills those of `full` that have data with the sums times `scale`.
  void gather(const std::vector<TensorView>& full, float scale) const;

  /// Collective. Completes and gathers the sums. A compressed rule's replicas keep their own.
  void gather_mean(const std::vector<TensorView>& full, float scale);

  [[nodiscard]] TensorView sum_of(std::size_t bucket, const Segment& segment) const {
    return sums_[bucket].of(segment);
  }

  /// Gradients must not be aliased, which holds on several ranks and under a compressed rule.
  [[nodiscard]] const TensorView& shard(std::size_t bucket) const { return sums_[bucket].values(); }
  void stop_aliasing();

  /// Takes one edit for each tensor. To be clamped, the sums must be complete.
  void apply(std::span<const GradEdit> edits);
  void clear();

  [[nodiscard]] ExchangeErrors& exchange_errors() const { return errors_; }

  [[nodiscard]] std::int64_t bytes() const {
    return sum_over(sums_, &BucketSum::bytes) + errors_.bytes();
  }

 private:
  [[nodiscard]] TensorView subshard(std::size_t bucket) const;
  [[nodiscard]] Communicator& replicas_of(std::size_t bucket) const {
    return *context_.groups_of(context_.table.buckets()[bucket]).replicate;
  }
  /// Returns whether every replica holds the rounded sum of its full shard. It must keep that,
  /// since sending it again would take 32 bits.
  [[nodiscard]] bool holds_rounded_sums() const {
    return is_complete_ && context_.plan.quantizes_exchange();
  }
  [[nodiscard]] bool can_alias() const;
  void reduce_ordered(Communicator& ranks, const Bucket& layout, DType wire,
                      std::span<const Gradient> gradients, const Sum& target);
  void reduce_native(Communicator& ranks, const Bucket& layout, std::span<const Gradient> gradients,
                     const Sum& target);
  void add_pieces(std::size_t bucket, Range range, std::vector<Piece>& pieces) const;
  void add_across_replicas(std::size_t bucket);
  void add_across_pp_stages();
  [[nodiscard]] bool counts_in_another_pp_stage(std::size_t bucket) const;
  void clear_other_subshards(std::size_t bucket);
  void prepare_to_write();

  EngineContext& context_;
  ExchangeErrors& errors_;
  std::vector<BucketSum> sums_;
  Known known_;
  bool is_complete_ = false;
  bool has_replicas_sums_ = false;
  bool has_ties_sums_ = false;
  TransferWindow window_{context_.plan.buckets_in_flight()};
};

}  // namespace shardwise
