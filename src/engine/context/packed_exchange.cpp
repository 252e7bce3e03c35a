#include "engine/context/packed_exchange.h"

#include <utility>

#include "util/lists.h"

namespace shardwise {
namespace {

/// This is one side of an all-to-all. The other ranks' pieces lie end to end in one buffer.
struct PackedMessage {
  std::vector<std::int64_t> counts;
  TensorView message;
  /// These go from the pieces into the message.
  std::vector<Copy> copies;

  PackedMessage(BufferPool& buffers, DType dtype, std::span<const Pieces> by_rank, int own_rank) {
    for (const Pieces& pieces : by_rank) counts.push_back(sum_over(pieces, &TensorView::size));
    counts[own_rank] = 0;
    message = buffers.take(dtype, sum_over(counts, std::identity()));
    Pieces sent;
    for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
      if (counts[rank] > 0) extend(sent, by_rank[rank]);
    }
    copies = packing(sent, message);
  }
};

}  // namespace

std::vector<Copy> packing(const Pieces& pieces, const TensorView& buffer) {
  std::int64_t at = 0;
  return mapped(pieces, [&](const TensorView& piece) {
    return Copy{buffer.slice(std::exchange(at, at + piece.size), piece.size), piece};
  });
}

Pending start_packed_exchange(Communicator& ranks, Backend& backend, BufferPool& buffers,
                              DType dtype, std::span<const Pieces> send,
                              std::span<const Pieces> receive) {
  const int rank = ranks.rank();
  std::vector<Copy> own;
  for (std::size_t i = 0; i < send[rank].size(); ++i) {
    own.push_back({receive[rank][i], send[rank][i]});
  }
  backend.copy(own);
  if (ranks.size() == 1) return make_transfer([] {});

  const PackedMessage outgoing(buffers, dtype, send, rank);
  PackedMessage incoming(buffers, dtype, receive, rank);
  backend.copy(outgoing.copies);
  return followed_by(
      ranks.all_to_all(outgoing.message, outgoing.counts, incoming.message, incoming.counts),
      [&backend, copies = reversed(std::move(incoming.copies))] { backend.copy(copies); });
}

}  // namespace shardwise
