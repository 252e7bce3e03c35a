#include "checkpoint/ranks.h"

namespace shardwise::checkpoint {
namespace {

void append_from(std::int64_t start, Stripes stripes, Stripes& all) {
  for (Stripe& stripe : stripes) {
    stripe.elements.begin += start;
    all.push_back(std::move(stripe));
  }
}

}  // namespace

RankList Ranks::numbered(std::vector<int> in_stage) const {
  for (int& rank : in_stage) rank += mesh_.pp_rank() * mesh_.dp_size();
  return std::make_shared<const std::vector<int>>(std::move(in_stage));
}

Ranks::ByTensor Ranks::by_shard(std::span<const Bucket> buckets, int copies) const {
  ByTensor all;
  for (std::size_t number = 0; number < table_.splits().holders.size(); ++number) {
    const Holders& holders = table_.splits().holders[number];
    for (int slice = 0; slice < std::ssize(holders.by_slice); ++slice) {
      std::vector<Bucket> theirs;
      for (const Bucket& bucket : buckets) {
        if (bucket.holders == number) theirs.push_back(table_.for_slice(bucket, slice));
      }
      std::vector<int> ranks = holders.by_slice[slice];
      ranks.resize(static_cast<std::size_t>(copies) * holders.mesh.shard_size);
      for (auto& [tensor, stripes] : stripes_of(theirs, numbered(std::move(ranks)), copies)) {
        const std::int64_t start = number > 0 ? table_.split_of(tensor)->slices[slice].start() : 0;
        append_from(start, std::move(stripes), all[tensor]);
      }
    }
  }
  return all;
}

Ranks::ByTensor Ranks::by_subshard(std::span<const Bucket> buckets) const {
  std::vector<int> ordered(mesh_.dp_size());
  for (int rank = 0; rank < mesh_.dp_size(); ++rank) ordered[mesh_.subshard_of(rank)] = rank;
  return stripes_of(buckets, numbered(std::move(ordered)));
}

Stripes Ranks::by_slice(const SplitTensor& tensor, int position) const {
  Stripes all;
  for (std::size_t number = 0; number < tensor.slices.size(); ++number) {
    const Slice& slice = tensor.slices[number];
    const int rank = table_.splits().holders[tensor.holders].by_slice[number][position];
    append_from(slice.start(), on_one_rank(slice.size(), numbered({rank})->front()), all);
  }
  return all;
}

Array array_of(const ElementType& type, const Shape& shape, const SplitTensor* split,
               Stripes stripes, int copies) {
  if (split == nullptr) return {&type, shape, std::move(stripes), copies};
  return {&type, split->split.shape, std::move(stripes), copies, {}, split->split.axes};
}

}  // namespace shardwise::checkpoint
