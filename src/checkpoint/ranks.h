#pragma once

#include <map>
#include <span>
#include <vector>

#include "checkpoint/format/manifest.h"
#include "engine/context/engine_context.h"

namespace shardwise::checkpoint {

/// Says which rank's part has which elements. Ranks are numbered over all pipeline stages.
class Ranks {
 public:
  using ByTensor = std::map<std::size_t, Stripes>;

  explicit Ranks(const EngineContext& context) : table_(context.table), mesh_(context.plan.mesh) {}

  [[nodiscard]] int mine() const { return mesh_.world_rank; }

  /// These are for what the first `copies` shard groups hold, and for what all ranks divide.
  [[nodiscard]] ByTensor by_shard(std::span<const Bucket> buckets, int copies = 1) const;
  [[nodiscard]] ByTensor by_subshard(std::span<const Bucket> buckets) const;

  /// This is for a tensor whose every slice is written by the holder at this `position`.
  [[nodiscard]] Stripes by_slice(const SplitTensor& tensor, int position) const;

 private:
  [[nodiscard]] RankList numbered(std::vector<int> in_stage) const;

  const TensorTable& table_;
  DeviceMesh mesh_;
};

/// Returns an array of this rank's `shape`, or else of the whole tensor that is `split`.
Array array_of(const ElementType& type, const Shape& shape, const SplitTensor* split,
               Stripes stripes, int copies = 1);

/// Returns where this rank's elements start in such an array.
inline std::int64_t start_of(const SplitTensor* split) {
  return split != nullptr ? split->own().start() : 0;
}

}  // namespace shardwise::checkpoint
