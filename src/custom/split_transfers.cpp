#include "custom/split_transfers.h"

#include "engine/context/packed_exchange.h"

namespace shardwise {
namespace {

/// Returns whether the owner with this rank exchanges the tensor with the holders of this copy.
using IsPaired = std::function<bool(int owner, std::size_t tensor, int replica)>;

/// These are indexed by the rank at the other end, which is an owner and a holder in turn.
struct SliceRoutes {
  std::vector<Pieces> in_shard;
  std::vector<Pieces> in_whole;
};

SliceRoutes slice_routes(const EngineContext& context, std::size_t bucket,
                         const std::vector<bool>& chosen, const IsPaired& is_paired,
                         const ShardValues& shard, std::span<const TensorView> whole) {
  const TensorTable& table = context.table;
  const Holders& holders = table.splits().holders[table.buckets()[bucket].holders];
  const int ranks = context.dp_group->size();
  const int me = context.dp_group->rank();
  SliceRoutes routes{std::vector<Pieces>(ranks), std::vector<Pieces>(ranks)};
  for (const Segment& segment : table.buckets()[bucket].segments) {
    const std::size_t t = segment.tensor;
    if (!chosen[t]) continue;
    const Range all{0, table.whole_size(t)};
    const auto own = table.held_by({me, holders.slice, holders.mesh.shard_rank()}, bucket, t, all);
    for (int owner = 0; owner < ranks; ++owner) {
      if (!is_paired(owner, t, holders.mesh.replicate_rank())) continue;
      for (const auto& run : own) routes.in_shard[owner].push_back(shard(bucket, run.segment));
    }
    for (int replica = 0; replica < holders.mesh.replicate_size; ++replica) {
      if (!is_paired(me, t, replica)) continue;
      for (const Holders::Member& holder : holders.copy(replica)) {
        for (const auto& [s, in_whole] : table.held_by(holder, bucket, t, all)) {
          routes.in_whole[holder.rank].push_back(whole[t].slice(in_whole, s.size()));
        }
      }
    }
  }
  return routes;
}

std::vector<std::size_t> split_buckets(const TensorTable& table, const std::vector<bool>& chosen) {
  const auto is_chosen = [&](const Segment& s) { return chosen[s.tensor]; };
  return where(table.buckets(), [&](const Bucket& bucket) {
    return bucket.holders > 0 && std::ranges::any_of(bucket.segments, is_chosen);
  });
}

}  // namespace

void join_on_owners(EngineContext& context, const OwnedState& state,
                    const std::vector<bool>& chosen, const ShardValues& from,
                    std::span<const TensorView> whole, std::optional<DType> dtype) {
  TransferWindow window;
  for (const std::size_t bucket : split_buckets(context.table, chosen)) {
    const Bucket& layout = context.table.buckets()[bucket];
    const Holders& holders = context.table.splits().holders[layout.holders];
    // Copies are alike, so each owner reads the one that it is a part of.
    std::vector<int> replica_of(context.dp_group->size());
    for (int replica = 0; replica < holders.mesh.replicate_size; ++replica) {
      for (const Holders::Member& member : holders.copy(replica)) replica_of[member.rank] = replica;
    }
    const auto is_paired = [&](int owner, std::size_t tensor, int replica) {
      return state.is_owner(owner, tensor) && replica_of[owner] == replica;
    };
    const SliceRoutes routes = slice_routes(context, bucket, chosen, is_paired, from, whole);
    window.push(start_packed_exchange(*context.dp_group, *context.backend, context.buffers,
                                      dtype.value_or(layout.dtypes.compute), routes.in_shard,
                                      routes.in_whole));
  }
  window.drain();
}

void scatter_slices(EngineContext& context, OwnedState& state) {
  const auto is_paired = [&](int owner, std::size_t tensor, int /*replica*/) {
    return owner == state.owners()[tensor];
  };
  const auto weights = [&](std::size_t bucket, const Segment& segment) {
    return context.weight_in(bucket, segment, Access::kUpdate);
  };
  const std::vector<TensorView> slices = context.table.weights(state.has_owner());
  TransferWindow all_gathers;
  for (const std::size_t bucket : split_buckets(context.table, state.has_owner())) {
    const Bucket& layout = context.table.buckets()[bucket];
    for (const Segment& segment : layout.segments) state.open(segment.tensor);
    const SliceRoutes routes =
        slice_routes(context, bucket, state.has_owner(), is_paired, weights, state.masters());
    start_packed_exchange(*context.dp_group, *context.backend, context.buffers,
                          layout.dtypes.compute, routes.in_whole, routes.in_shard)
        ->wait();
    all_gathers.push(context.all_gather_of(layout).complete(layout, slices));
  }
  all_gathers.drain();
}

}  // namespace shardwise
