#include "engine/context/bucket_all_gather.h"

#include <algorithm>

#include "util/lists.h"
#include "util/profiler.h"

namespace shardwise {

std::vector<Copy> unpacking(const Bucket& bucket, Range range, const TensorView& flat,
                            const FullTensorOf& full) {
  std::vector<Copy> copies;
  for (const Segment& segment : bucket.segments_in(range)) {
    const TensorView tensor = full(segment.tensor);
    if (tensor.data == nullptr) continue;
    copies.push_back({elements_of(tensor, segment), place_of(flat, segment)});
  }
  return copies;
}

BucketAllGather::Message BucketAllGather::pack(const Bucket& bucket,
                                               const TensorView& shard) const {
  if (shard_group_.size() == 1) return {bucket, shard, nullptr};
  const TensorView buffer = buffers_.take(shard.dtype, bucket.size);
  backend_.copy_one(buffer.slice(own(bucket).begin, shard.size), shard);
  return {bucket, buffer, nullptr};
}

void BucketAllGather::start(Message& message) const {
  if (shard_group_.size() > 1) message.transfer = shard_group_.all_gather(message.buffer);
}

Pending BucketAllGather::receive(Message message, const FullTensorOf& full) const {
  auto copies = unpacking(message.bucket, {0, message.bucket.size}, message.buffer, full);
  return unpack_later(std::move(message.transfer), std::move(copies));
}

Pending BucketAllGather::complete(const Bucket& bucket, std::span<const TensorView> full) const {
  const auto is_wanted = [&](const Segment& s) { return full[s.tensor].data != nullptr; };
  const auto first = std::ranges::find_if(bucket.segments, is_wanted);
  if (shard_group_.size() == 1 || first == bucket.segments.end()) return nullptr;
  const ProfilerRange range("all_gather");
  const TensorView& like = full[first->tensor];
  const auto full_of = [&](std::size_t tensor) { return full[tensor]; };
  return like.device == Device::kCpu ? complete_in_place(bucket, like.dtype, full_of)
                                     : complete_in_buffer(bucket, like.dtype, full_of);
}

Pending BucketAllGather::complete_in_place(const Bucket& bucket, DType dtype,
                                           const FullTensorOf& full) const {
  const int ranks = shard_group_.size();
  std::vector<Pieces> outgoing(ranks);
  std::vector<Pieces> incoming(ranks);
  std::vector<Copy> arrived;
  for (int rank = 0; rank < ranks; ++rank) {
    std::vector<Segment> segments = bucket.segments_in(bucket.share(rank, ranks));
    std::erase_if(segments, [&](const Segment& s) { return full(s.tensor).data == nullptr; });
    const HostMessage message(segments, dtype, full, buffers_);
    if (rank == shard_group_.rank()) {
      backend_.copy(message.packing);
      outgoing.assign(ranks, message.pieces);
      outgoing[rank].clear();
    } else {
      incoming[rank] = message.pieces;
      extend(arrived, reversed(message.packing));
    }
  }
  return unpack_later(shard_group_.send_and_receive(outgoing, incoming), std::move(arrived));
}

Pending BucketAllGather::complete_in_buffer(const Bucket& bucket, DType dtype,
                                            const FullTensorOf& full) const {
  const TensorView buffer = buffers_.take(dtype, bucket.size);
  const auto copies_of = [&](std::int64_t begin, std::int64_t end) {
    return unpacking(bucket, {begin, end - begin}, buffer.slice(begin, end - begin), full);
  };
  const auto [begin, size] = own(bucket);
  backend_.copy(reversed(copies_of(begin, begin + size)));
  std::vector<Copy> others = copies_of(0, begin);
  extend(others, copies_of(begin + size, bucket.size));
  return unpack_later(shard_group_.all_gather(buffer), std::move(others));
}

Pending BucketAllGather::unpack_later(Pending transfer, std::vector<Copy> copies) const {
  return followed_by(std::move(transfer),
                     [&backend = backend_, all = std::move(copies)] { backend.copy(all); });
}

}  // namespace shardwise
