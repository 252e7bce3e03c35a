#include "compress/cuts.h"

#include <algorithm>
#include <numeric>

#include "util/lists.h"

namespace shardwise {
namespace {

std::vector<std::size_t> in_group_order(const TensorTable& table) {
  std::vector<std::size_t> tensors = where(table.placed());
  std::erase_if(tensors, [&](std::size_t tensor) { return table[tensor].weight.size == 0; });
  std::ranges::stable_sort(tensors, {}, [&](std::size_t tensor) { return table[tensor].group; });
  return tensors;
}

}  // namespace

std::int64_t CompressedVector::padding_in(int chunk) const {
  return std::clamp((chunk + 1) * chunk_size - size, std::int64_t{0}, chunk_size);
}

Cuts::Cuts(const TensorTable& table, int workers, Joining joining) {
  // Padding enters the scales, so this is the published amount and not the least that would do.
  const std::int64_t multiple = std::int64_t{workers} * std::lcm(workers, 8);
  // Each tensor lies in one vector, from some element on.
  std::vector<std::pair<std::size_t, std::int64_t>> starts(table.size());
  for (const std::size_t tensor : in_group_order(table)) {
    if (vectors.empty() || joining == Joining::kEachTensorAlone) {
      vectors.emplace_back().name = table[tensor].name;
    }
    CompressedVector& vector = vectors.back();
    starts[tensor] = {vectors.size() - 1, vector.size};
    vector.tensors.push_back(tensor);
    vector.size += table[tensor].weight.size;
    vector.chunk_size = round_up(vector.size, multiple) / workers;
  }

  for (std::size_t bucket = 0; bucket < table.buckets().size(); ++bucket) {
    std::vector<Cell>& inside = cells.emplace_back();
    const Range shard = table.shard(bucket);
    const std::int64_t subshard = shard.size / workers;
    for (int server = 0; server < workers; ++server) {
      for (const Segment& s :
           table.buckets()[bucket].segments_in({shard.begin + server * subshard, subshard})) {
        const auto [vector, start] = starts[s.tensor];
        const std::int64_t chunk_size = vectors[vector].chunk_size;
        for (std::int64_t at = s.begin; at < s.end;) {
          const std::int64_t chunk = (start + at) / chunk_size;
          std::int64_t end = std::min(s.end, (chunk + 1) * chunk_size - start);
          // The next cell starts on the tensor's own blocks, so sums do not depend on the layout.
          if (at % kBlock != 0) end = std::min(end, round_up(at, kBlock));
          const std::int64_t offset = s.offset + at - s.begin;
          inside.push_back({s.tensor,
                            vector,
                            static_cast<int>(chunk),
                            server,
                            {server * subshard + offset, end - at},
                            bits_per_server + offset});
          at = end;
        }
      }
    }
    bits_per_server += subshard;
  }
}

}  // namespace shardwise
