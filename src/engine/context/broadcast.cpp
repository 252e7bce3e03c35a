#include "engine/context/broadcast.h"

#include <algorithm>
#include <map>

#include "comm/transfer_window.h"
#include "engine/context/packed_exchange.h"

namespace shardwise {

std::vector<Broadcast> plan_broadcasts(std::span<const TensorView> tensors,
                                       std::span<const int> roots, bool coalesces) {
  constexpr std::int64_t kCoalescedBytes = 1 << 22;
  constexpr std::int64_t kLargestMessage = 1 << 26;
  std::vector<Broadcast> all;
  // Each root has at most one broadcast that takes more small tensors.
  std::map<int, std::size_t> open;
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    const TensorView& values = tensors[tensor];
    if (values.data == nullptr || values.size == 0) continue;
    const int root = roots.empty() ? 0 : roots[tensor];
    if (!coalesces || !is_small(values)) {
      for (std::int64_t at = 0; at < values.size; at += kLargestMessage) {
        const TensorView piece = values.slice(at, std::min(kLargestMessage, values.size - at));
        all.push_back({root, {tensor}, {piece}, piece.bytes()});
      }
      continue;
    }
    if (open.try_emplace(root, all.size()).second) all.push_back({root});
    Broadcast& shared = all[open[root]];
    shared.tensors.push_back(tensor);
    shared.pieces.push_back(bytes_of(values));
    shared.bytes += values.bytes();
    if (shared.bytes >= kCoalescedBytes) open.erase(root);
  }
  return all;
}

Pending Broadcast::start(Communicator& ranks, Backend& backend, BufferPool& buffers) const {
  if (pieces.size() == 1) return ranks.broadcast(pieces[0], root);
  const TensorView buffer = buffers.take(DType::kByte, bytes);
  const std::vector<Copy> copies = packing(pieces, buffer);
  if (ranks.rank() == root) {
    backend.copy(copies);
    return ranks.broadcast(buffer, root);
  }
  return followed_by(ranks.broadcast(buffer, root),
                     [&backend, copies] { backend.copy(reversed(copies)); });
}

void broadcast_tensors(Communicator& ranks, std::span<const TensorView> tensors,
                       std::span<const int> roots) {
  TransferWindow window;
  for (const Broadcast& message : plan_broadcasts(tensors, roots, /*coalesces=*/false)) {
    window.push(ranks.broadcast(message.pieces[0], message.root));
  }
  window.drain();
}

}  // namespace shardwise
