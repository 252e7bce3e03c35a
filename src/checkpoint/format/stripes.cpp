#include "checkpoint/format/stripes.h"

#include <algorithm>

namespace shardwise::checkpoint {
namespace {

std::span<const int> ranks_of(const Stripe& stripe, CopyOf copy) {
  const std::size_t count = stripe.ranks->size() / copy.count;
  return std::span(*stripe.ranks).subspan(count * copy.number, count);
}

std::int64_t begin_of(const Stripe& stripe) { return stripe.elements.begin; }

Stripes joined(const Stripes& stripes, std::int64_t ranks) {
  Stripes fewer;
  for (const Stripe& next : stripes) {
    const auto goes_on_from = [&](const Stripe& last) {
      return last.chunk == next.chunk &&
             (last.skip + last.elements.size) % (last.chunk * ranks) == next.skip;
    };
    if (!fewer.empty() && goes_on_from(fewer.back())) {
      fewer.back().elements.size += next.elements.size;
    } else {
      fewer.push_back(next);
    }
  }
  return fewer;
}

}  // namespace

Stripes on_one_rank(std::int64_t size, int rank) {
  if (size == 0) return {};
  return {{{0, size}, std::make_shared<const std::vector<int>>(1, rank), size}};
}

std::map<std::size_t, Stripes> stripes_of(std::span<const Bucket> buckets, const RankList& ranks,
                                          int copies) {
  const int count = static_cast<int>(ranks->size()) / copies;
  std::map<std::size_t, Stripes> by_tensor;
  for (const Bucket& bucket : buckets) {
    const std::int64_t chunk = bucket.share(0, count).size;
    for (const Segment& s : bucket.segments) {
      if (s.size() == 0) continue;
      by_tensor[s.tensor].push_back({{s.begin, s.size()}, ranks, chunk, s.offset});
    }
  }
  for (auto& [tensor, stripes] : by_tensor) {
    std::ranges::sort(stripes, {}, begin_of);
    stripes = joined(stripes, count);
  }
  return by_tensor;
}

int rank_with(const Stripes& stripes, CopyOf copy, std::int64_t element) {
  const Stripe& stripe = *(std::ranges::upper_bound(stripes, element, {}, begin_of) - 1);
  const std::span<const int> ranks = ranks_of(stripe, copy);
  return ranks[(stripe.skip + element - begin_of(stripe)) / stripe.chunk % std::ssize(ranks)];
}

std::int64_t elements_on(const Stripes& stripes, CopyOf copy, int rank) {
  std::int64_t total = 0;
  for (const Stripe& stripe : stripes) {
    const std::span<const int> ranks = ranks_of(stripe, copy);
    const std::int64_t before = (std::ranges::find(ranks, rank) - ranks.begin()) * stripe.chunk;
    const std::int64_t round = std::ssize(ranks) * stripe.chunk;
    if (before == round) continue;
    const auto among_first = [&](std::int64_t dealt) {
      return dealt / round * stripe.chunk +
             std::clamp<std::int64_t>(dealt % round - before, 0, stripe.chunk);
    };
    total += among_first(stripe.skip + stripe.elements.size) - among_first(stripe.skip);
  }
  return total;
}

}  // namespace shardwise::checkpoint
