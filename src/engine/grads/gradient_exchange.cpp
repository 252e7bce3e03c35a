#include "engine/grads/gradient_exchange.h"

#include <utility>

#include "util/lists.h"

namespace shardwise {
namespace {

IncomingGradients exchange_in_place(EngineContext& context, Communicator& ranks,
                                    const Bucket& bucket, DType wire,
                                    std::span<const Gradient> gradients) {
  const auto share_of = [&](int rank) {
    return bucket.segments_in(bucket.share(rank, ranks.size()));
  };
  const std::vector<Segment> mine = share_of(ranks.rank());
  std::vector<Pieces> outgoing(ranks.size());
  std::vector<Pieces> incoming(ranks.size());
  std::vector<std::vector<TensorView>> terms(ranks.size());
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (rank == ranks.rank()) continue;
    HostMessage out(
        share_of(rank), wire, [&](std::size_t t) { return gradients[t].view; }, context.buffers);
    context.backend->copy(out.packing);
    outgoing[rank] = std::move(out.pieces);
    HostMessage in(
        mine, wire, [](std::size_t) { return TensorView{}; }, context.buffers);
    incoming[rank] = std::move(in.pieces);
    terms[rank] = std::move(in.places);
  }
  return {ranks.send_and_receive(outgoing, incoming), std::move(terms)};
}

IncomingGradients exchange_in_buffers(EngineContext& context, Communicator& ranks,
                                      const Bucket& bucket, DType wire,
                                      std::span<const Gradient> gradients) {
  const int me = ranks.rank();
  const Range mine = bucket.share(me, ranks.size());
  const TensorView incoming = context.buffers.take(wire, bucket.size - mine.size);
  const std::vector<Segment> segments = bucket.segments_in(mine);
  std::vector<std::vector<TensorView>> terms(ranks.size());
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (rank == me) continue;
    const TensorView run = incoming.slice((rank < me ? rank : rank - 1) * mine.size, mine.size);
    terms[rank] = mapped(segments, [&](const Segment& segment) { return place_of(run, segment); });
  }

  const TensorView outgoing = context.buffers.take(wire, incoming.size);
  const Range after{mine.begin + mine.size, outgoing.size - mine.begin};
  std::vector<Copy> copies = packing(bucket, {0, mine.begin}, gradients, outgoing);
  extend(copies, packing(bucket, after, gradients, outgoing.slice(mine.begin, after.size)));
  context.backend->copy(copies);

  std::vector<std::int64_t> counts(ranks.size(), mine.size);
  counts[me] = 0;
  return {ranks.all_to_all(outgoing, counts, incoming, counts), std::move(terms)};
}

}  // namespace

IncomingGradients exchange_gradients(EngineContext& context, Communicator& ranks,
                                     const Bucket& bucket, DType wire,
                                     std::span<const Gradient> gradients) {
  if (ranks.size() == 1) return {};
  return context.plan.placement.device == Device::kCpu
             ? exchange_in_place(context, ranks, bucket, wire, gradients)
             : exchange_in_buffers(context, ranks, bucket, wire, gradients);
}

std::vector<Copy> packing(const Bucket& bucket, Range range, std::span<const Gradient> gradients,
                          const TensorView& into) {
  return mapped(bucket.segments_in(range), [&](const Segment& s) {
    return Copy{place_of(into, s), elements_of(gradients[s.tensor].view, s)};
  });
}

}  // namespace shardwise
