#include "muon/owner_exchange.h"

#include <algorithm>
#include <utility>

#include "engine/context/packed_exchange.h"
#include "util/lists.h"
#include "util/profiler.h"

namespace shardwise::muon {
namespace {

/// This has the views of one batch. The lists are indexed by rank.
struct Routes {
  /// This rank works on these, each in a buffer.
  std::vector<std::pair<Matrix, TensorView>> owned;
  /// These parts of those buffers are held by each rank of the shard group.
  std::vector<Pieces> by_holder;
  /// These parts of this rank's shards are worked on by each rank of the shard group, and by the
  /// shard group of each replica.
  std::vector<Pieces> by_owner;
  std::vector<Pieces> by_replica;
};

class OwnerExchange {
 public:
  OwnerExchange(EngineContext& context, std::span<const TensorView> shards, DType dtype)
      : context_(context), mesh_(context.plan.mesh), shards_(shards), dtype_(dtype) {}

  [[nodiscard]] Routes route(const Batch& batch) const {
    Routes routes{{},
                  std::vector<Pieces>(mesh_.shard_size),
                  std::vector<Pieces>(mesh_.shard_size),
                  std::vector<Pieces>(mesh_.replicate_size)};
    const auto own_size = [&](const OwnedMatrix& m) {
      return m.owner == mesh_.dp_rank() ? round_up(m.matrix.size(), kBlock) : 0;
    };
    const TensorView buffer = context_.buffers.take(dtype_, sum_over(batch, own_size));
    std::int64_t used = 0;
    for (const OwnedMatrix& entry : batch) {
      const Matrix& matrix = entry.matrix;
      const int replica = entry.owner / mesh_.shard_size;
      for (const TensorView& piece : held_here(matrix)) {
        routes.by_replica[replica].push_back(piece);
        if (replica != mesh_.replicate_rank()) continue;
        routes.by_owner[entry.owner % mesh_.shard_size].push_back(piece);
      }
      if (entry.owner != mesh_.dp_rank()) continue;
      const TensorView values = buffer.slice(used, matrix.size());
      used += own_size(entry);
      routes.owned.emplace_back(matrix, values);
      for (int holder = 0; holder < mesh_.shard_size; ++holder) {
        for (const auto& [bucket, s] : held_by(holder, matrix)) {
          routes.by_holder[holder].push_back(values.slice(s.begin - matrix.begin, s.size()));
        }
      }
    }
    return routes;
  }

  [[nodiscard]] Pending gather(const Routes& routes) const {
    return exchange(routes.by_owner, routes.by_holder);
  }

  [[nodiscard]] Pending scatter(const Routes& routes) const {
    return exchange(routes.by_holder, routes.by_owner);
  }

  /// The replicas' shares differ in size, so an all-gather would mostly send padding.
  [[nodiscard]] Pending broadcast(std::span<const Pieces> by_replica) const {
    if (mesh_.replicate_size == 1) return nullptr;
    const auto size = [](const Pieces& pieces) { return sum_over(pieces, &TensorView::size); };
    const TensorView buffer = context_.buffers.take(dtype_, sum_over(by_replica, size));
    std::vector<Copy> own;
    std::vector<Copy> others;
    std::vector<TensorView> shares;
    std::int64_t at = 0;
    for (int replica = 0; replica < mesh_.replicate_size; ++replica) {
      shares.push_back(buffer.slice(at, size(by_replica[replica])));
      at += shares.back().size;
      std::ranges::move(packing(by_replica[replica], shares.back()),
                        std::back_inserter(replica == mesh_.replicate_rank() ? own : others));
    }
    Backend& backend = *context_.backend;
    backend.copy(own);
    std::vector<Pending> transfers;
    for (int replica = 0; replica < mesh_.replicate_size; ++replica) {
      if (shares[replica].size == 0) continue;
      transfers.push_back(context_.replicate_group->broadcast(shares[replica], replica));
    }
    return make_transfer(
        [&backend, all = std::move(transfers), copies = reversed(std::move(others))] {
          for (const Pending& transfer : all) transfer->wait();
          backend.copy(copies);
        });
  }

 private:
  /// Returns the parts of a matrix in a rank's shards, each with its bucket.
  [[nodiscard]] std::vector<std::pair<std::size_t, Segment>> held_by(int holder,
                                                                     const Matrix& matrix) const {
    std::vector<std::pair<std::size_t, Segment>> parts;
    for (const std::size_t number : context_.table.buckets_of(matrix.tensor)) {
      const Bucket& bucket = context_.table.buckets()[number];
      for (const Segment& s : bucket.segments_in(bucket.share(holder, mesh_.shard_size))) {
        const std::int64_t begin = std::max(s.begin, matrix.begin);
        const std::int64_t end = std::min(s.end, matrix.begin + matrix.size());
        if (s.tensor != matrix.tensor || begin >= end) continue;
        parts.emplace_back(number, Segment{s.tensor, begin, end, s.offset + begin - s.begin});
      }
    }
    return parts;
  }

  [[nodiscard]] Pieces held_here(const Matrix& matrix) const {
    return mapped(held_by(mesh_.shard_rank(), matrix),
                  [&](const auto& part) { return place_of(shards_[part.first], part.second); });
  }

  [[nodiscard]] Pending exchange(std::span<const Pieces> send,
                                 std::span<const Pieces> receive) const {
    return start_packed_exchange(*context_.shard_group, *context_.backend, context_.buffers, dtype_,
                                 send, receive);
  }

  EngineContext& context_;
  const DeviceMesh& mesh_;
  std::span<const TensorView> shards_;
  DType dtype_;
};

}  // namespace

void orthogonalize_on_owners(EngineContext& context, std::span<const Batch> batches,
                             std::span<const TensorView> shards, DType dtype,
                             const Orthogonalize& orthogonalize) {
  const OwnerExchange exchange(context, shards, dtype);
  TransferWindow broadcasts(1);
  TransferWindow scatters(1);
  TransferWindow gathers(1);
  const auto work_on = [&](const Routes& routes) {
    for (const auto& [matrix, values] : routes.owned) {
      const ProfilerRange range("orthogonalize");
      orthogonalize(values, matrix);
    }
    scatters.push(exchange.scatter(routes), [&, by_replica = routes.by_replica] {
      broadcasts.push(exchange.broadcast(by_replica));
    });
  };
  for (const Batch& batch : batches) {
    const Routes routes = exchange.route(batch);
    gathers.push(exchange.gather(routes), [&, routes] { work_on(routes); });
  }
  gathers.drain();
  scatters.drain();
  broadcasts.drain();
}

}  // namespace shardwise::muon
