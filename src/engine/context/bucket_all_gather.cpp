#include "engine/context/bucket_all_gather.h"

#include <algorithm>

namespace shardwise {

void BucketAllGather::publish(std::size_t bucket) {
  if (context_.shard_group->size() == 1) return;
  const Bucket& layout = context_.table.buckets()[bucket];
  const auto is_wanted = [&](const Segment& s) { return tensors_[s.tensor].data != nullptr; };
  const auto first = std::ranges::find_if(layout.segments, is_wanted);
  if (first == layout.segments.end()) return;

  const TensorView message = context_.buffers.take(tensors_[first->tensor].dtype, layout.size);
  const auto unpacking = [&](Range range) {
    std::vector<Copy> copies;
    for (const Segment& s : layout.segments_in(range)) {
      if (!is_wanted(s)) continue;
      copies.push_back(
          {elements_of(tensors_[s.tensor], s), message.slice(range.begin + s.offset, s.size())});
    }
    return copies;
  };

  const Range mine = context_.table.shard(bucket);
  context_.backend->copy(reversed(unpacking(mine)));

  const std::int64_t end = mine.begin + mine.size;
  window_.push(
      context_.shard_group->all_gather(message),
      [this, before = unpacking({0, mine.begin}), after = unpacking({end, layout.size - end})] {
        context_.backend->copy(before);
        context_.backend->copy(after);
      });
}

void BucketAllGather::publish_all() {
  for (std::size_t bucket = 0; bucket < context_.table.buckets().size(); ++bucket) publish(bucket);
  finish();
}

void broadcast_tensors(Communicator& ranks, std::span<const TensorView> tensors,
                       std::span<const int> roots) {
  constexpr std::int64_t kLargestMessage = 1 << 26;
  TransferWindow window;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].data == nullptr) continue;
    for (std::int64_t at = 0; at < tensors[i].size; at += kLargestMessage) {
      const TensorView piece =
          tensors[i].slice(at, std::min(kLargestMessage, tensors[i].size - at));
      window.push(ranks.broadcast(piece, roots.empty() ? 0 : roots[i]));
    }
  }
  window.drain();
}

}  // namespace shardwise
