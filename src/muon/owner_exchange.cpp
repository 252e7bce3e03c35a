#include "muon/owner_exchange.h"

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
  /// These parts of those buffers are held by each rank of this copy.
  std::vector<Pieces> by_holder;
  /// These parts of this rank's shards are worked on by each rank of this copy, and by each copy.
  std::vector<Pieces> by_owner;
  std::vector<Pieces> by_replica;
};

/// Owners are numbered copy by copy.
class OwnerExchange {
 public:
  OwnerExchange(EngineContext& context, Owners owners, std::span<const TensorView> shards,
                DType dtype)
      : context_(context),
        holders_(context.table.splits().holders[owners.holders]),
        groups_(context.holder_groups[owners.holders]),
        by_slice_(owners.by_slice),
        copy_(by_slice_ ? *groups_.shard : *groups_.copy),
        members_(holders_.copy(mesh_.replicate_rank())),
        shards_(shards),
        dtype_(dtype) {
    if (by_slice_)
      std::erase_if(members_, [&](const auto& m) { return m.slice != holders_.slice; });
  }

  [[nodiscard]] Routes route(const Batch& batch) const {
    const int size = copy_.size();
    const int me = mesh_.replicate_rank() * size + copy_.rank();
    Routes routes{{},
                  std::vector<Pieces>(size),
                  std::vector<Pieces>(size),
                  std::vector<Pieces>(mesh_.replicate_size)};
    const auto own_size = [&](const OwnedMatrix& m) {
      return m.owner == me ? round_up(m.matrix.size(), kBlock) : 0;
    };
    const TensorView buffer = context_.buffers.take(dtype_, sum_over(batch, own_size));
    std::int64_t used = 0;
    for (const OwnedMatrix& entry : batch) {
      const Matrix& matrix = entry.matrix;
      const int replica = entry.owner / size;
      for (const auto& [bucket, s, in_matrix] : held_by(copy_.rank(), matrix)) {
        const TensorView piece = place_of(shards_[bucket], s);
        routes.by_replica[replica].push_back(piece);
        if (replica == mesh_.replicate_rank()) routes.by_owner[entry.owner % size].push_back(piece);
      }
      if (entry.owner != me) continue;
      const TensorView values = buffer.slice(used, matrix.size());
      used += own_size(entry);
      routes.owned.emplace_back(matrix, values);
      for (int holder = 0; holder < size; ++holder) {
        for (const auto& [bucket, s, in_matrix] : held_by(holder, matrix)) {
          routes.by_holder[holder].push_back(values.slice(in_matrix, s.size()));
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
      extend(replica == mesh_.replicate_rank() ? own : others,
             packing(by_replica[replica], shares.back()));
    }
    Backend& backend = *context_.backend;
    backend.copy(own);
    std::vector<Pending> transfers;
    for (int replica = 0; replica < mesh_.replicate_size; ++replica) {
      if (shares[replica].size == 0) continue;
      transfers.push_back(groups_.replicate->broadcast(shares[replica], replica));
    }
    return make_transfer(
        [&backend, all = std::move(transfers), copies = reversed(std::move(others))] {
          for (const Pending& transfer : all) transfer->wait();
          backend.copy(copies);
        });
  }

 private:
  struct Part {
    std::size_t bucket = 0;
    Segment segment;
    std::int64_t in_matrix = 0;
  };

  /// Returns the parts of a matrix in a rank's shards.
  [[nodiscard]] std::vector<Part> held_by(int holder, const Matrix& matrix) const {
    const TensorTable& table = context_.table;
    Range elements{matrix.begin, matrix.size()};
    if (by_slice_) {
      const auto runs = table.split_of(matrix.tensor)->own().runs(elements);
      elements = {runs.front().in_whole,
                  runs.back().in_whole + runs.back().size - runs.front().in_whole};
    }
    std::vector<Part> parts;
    for (const std::size_t bucket : table.buckets_of(matrix.tensor)) {
      for (const auto& [s, in_whole] :
           table.held_by(members_[holder], bucket, matrix.tensor, elements)) {
        parts.push_back({bucket, s, (by_slice_ ? s.begin : in_whole) - matrix.begin});
      }
    }
    return parts;
  }

  [[nodiscard]] Pending exchange(std::span<const Pieces> send,
                                 std::span<const Pieces> receive) const {
    return start_packed_exchange(copy_, *context_.backend, context_.buffers, dtype_, send, receive);
  }

  EngineContext& context_;
  const Holders& holders_;
  const DeviceMesh& mesh_ = holders_.mesh;
  const HolderGroups& groups_;
  bool by_slice_;
  Communicator& copy_;
  std::vector<Holders::Member> members_;
  std::span<const TensorView> shards_;
  DType dtype_;
};

}  // namespace

void orthogonalize_on_owners(EngineContext& context, Owners owners, std::span<const Batch> batches,
                             std::span<const TensorView> shards, DType dtype,
                             const Orthogonalize& orthogonalize) {
  const OwnerExchange exchange(context, owners, shards, dtype);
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
