#include "layout/layout.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "util/lists.h"

namespace shardwise {

std::vector<Segment> Bucket::segments_in(Range range) const {
  const std::int64_t range_end = range.begin + range.size;
  auto segment = std::partition_point(segments.begin(), segments.end(), [&](const Segment& s) {
    return s.offset + s.size() <= range.begin;
  });
  std::vector<Segment> inside;
  for (; segment != segments.end() && segment->offset < range_end; ++segment) {
    const std::int64_t first = std::max(segment->offset, range.begin);
    const std::int64_t last = std::min(segment->offset + segment->size(), range_end);
    if (first == last) continue;
    const std::int64_t to_tensor = segment->begin - segment->offset;
    inside.push_back({segment->tensor, first + to_tensor, last + to_tensor, first - range.begin});
  }
  return inside;
}

Bucket Bucket::with_sizes(const std::function<std::int64_t(std::size_t)>& size_of) const {
  Bucket resized = *this;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    Segment& s = resized.segments[i];
    const std::int64_t room = (i + 1 < segments.size() ? segments[i + 1].offset : size) - s.offset;
    s.end = std::clamp(size_of(s.tensor), s.begin, s.begin + room);
  }
  return resized;
}

std::int64_t default_bucket_size(int ranks) {
  // A bucket should stay in cache between packing and sending, yet no rank's share be tiny.
  constexpr std::int64_t kUsual = 1 << 22;
  constexpr std::int64_t kLeastPerRank = 1 << 15;
  return std::max(kUsual, kLeastPerRank * ranks);
}

std::vector<Bucket> plan_buckets(std::span<const TensorExtent> tensors, int ranks,
                                 std::int64_t bucket_size) {
  const std::int64_t unit = kBlock * ranks;
  const std::int64_t capacity = round_up(bucket_size, unit);

  struct Filling {
    Bucket bucket;
    std::size_t last_arrival = 0;
  };
  std::vector<Filling> all;
  std::map<std::tuple<DTypes, std::size_t, int, std::size_t>, std::size_t> newest;
  for (std::size_t arrival = 0; arrival < tensors.size(); ++arrival) {
    const auto [tensor, size, dtypes, optimizer, state_kind, holders] = tensors[arrival];
    const std::tuple kind(dtypes, optimizer, state_kind, holders);
    for (std::int64_t begin = 0; begin < size;) {
      if (!newest.contains(kind) || all[newest[kind]].bucket.size == capacity) {
        newest[kind] = all.size();
        all.push_back({{.dtypes = dtypes, .segments = {}, .holders = holders}});
      }
      auto& [bucket, last_arrival] = all[newest[kind]];
      const std::int64_t count = std::min(size - begin, capacity - bucket.size);
      bucket.segments.push_back({tensor, begin, begin + count, bucket.size});
      bucket.size += round_up(count, kBlock);
      last_arrival = arrival;
      begin += count;
    }
  }

  std::ranges::stable_sort(all, {}, &Filling::last_arrival);
  for (Filling& filling : all) filling.bucket.size = round_up(filling.bucket.size, unit);
  return mapped(all, [](Filling& filling) { return std::move(filling.bucket); });
}

}  // namespace shardwise
