#include "custom/owner_transfers.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "engine/context/broadcast.h"
#include "engine/context/packed_exchange.h"
#include "util/lists.h"

namespace shardwise {
namespace {

/// Most broadcasts need no buffer, and with several under way the owners can send at once.
constexpr std::size_t kBroadcastsInFlight = 8;

/// Replaces the small pieces by one buffer, and adds the copies into that to `copies`.
Pieces coalesced(const Pieces& pieces, BufferPool& buffers, std::vector<Copy>& copies) {
  Pieces large;
  Pieces small;
  for (const TensorView& piece : pieces) (is_small(piece) ? small : large).push_back(piece);
  if (const std::int64_t size = sum_over(small, &TensorView::size); size > 0) {
    large.push_back(buffers.take_as_state(DType::kFloat32, size));
    extend(copies, packing(small, large.back()));
  }
  return large;
}

/// The first use of any of the tensors waits for `arrival`.
void leave_pending(EngineContext& context, std::span<const std::size_t> tensors, Pending arrival) {
  const auto shared = std::make_shared<Pending>(std::move(arrival));
  const auto wait_once = [shared] {
    if (const Pending first = std::move(*shared)) first->wait();
  };
  for (const std::size_t tensor : tensors) {
    // A use waits for all buckets of its tensor. The first of those has no earlier layer's weights,
    // unless it is the only one.
    const std::size_t bucket = std::ranges::min(context.table.buckets_of(tensor));
    context.pending_weights.add(bucket, make_transfer(wait_once));
  }
}

}  // namespace

Pending start_host_exchange(EngineContext& context, std::span<const Pieces> send,
                            std::span<const Pieces> receive) {
  Communicator& ranks = *context.shard_group;
  std::vector<Pieces> outgoing(ranks.size());
  std::vector<Pieces> incoming(ranks.size());
  std::vector<Copy> before;
  std::vector<Copy> after;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (rank == ranks.rank()) continue;
    outgoing[rank] = coalesced(send[rank], context.buffers, before);
    incoming[rank] = coalesced(receive[rank], context.buffers, after);
  }
  after = reversed(std::move(after));
  for (std::size_t i = 0; i < send[ranks.rank()].size(); ++i) {
    after.push_back({receive[ranks.rank()][i], send[ranks.rank()][i]});
  }
  context.backend->copy(before);
  return followed_by(ranks.send_and_receive(outgoing, incoming),
                     [&backend = *context.backend, after] { backend.copy(after); });
}

void broadcast_from_owners(EngineContext& context, const std::vector<bool>& chosen,
                           std::span<const int> owners) {
  if (context.dp_group->size() == 1) return;
  const bool overlaps = context.plan.overlap_step;
  const std::vector<Broadcast> broadcasts = plan_broadcasts(context.table.weights(chosen), owners);
  TransferWindow window(kBroadcastsInFlight);
  for (const Broadcast& broadcast : broadcasts) {
    Pending transfer = broadcast.start(*context.dp_group, *context.backend, context.buffers);
    if (!overlaps) {
      window.push(std::move(transfer));
    } else if (context.plan.placement.device == Device::kCpu) {
      leave_pending(context, broadcast.tensors, std::move(transfer));
    } else {
      window.push(std::move(transfer),
                  [&] { leave_pending(context, broadcast.tensors, context.backend->mark()); });
    }
  }
  window.drain();
}

}  // namespace shardwise
