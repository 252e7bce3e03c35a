// Which rank's file has which elements of an array, said without listing them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "layout/layout.h"

namespace shardwise::checkpoint {

/// Many stripes share one.
using RankList = std::shared_ptr<const std::vector<int>>;

/// Consecutive elements that are dealt to `ranks` in turn, `chunk` at a time, as if `skip` elements
/// had been dealt before them. An array with several copies has an equal part of `ranks` for each.
struct Stripe {
  Range elements;
  RankList ranks;
  std::int64_t chunk = 1;
  std::int64_t skip = 0;
};

/// In order. They hold each element of their array once.
using Stripes = std::vector<Stripe>;

/// One of `count` arrays that are cut alike.
struct CopyOf {
  int number = 0;
  int count = 1;
};

/// For an array that one rank has whole.
Stripes on_one_rank(std::int64_t size, int rank);

/// By tensor, where each bucket is cut into equal ranges for `ranks`, or for each copy's part of
/// them. Buckets of one size make one stripe, so their number does not matter.
std::map<std::size_t, Stripes> stripes_of(std::span<const Bucket> buckets, const RankList& ranks,
                                          int copies = 1);

int rank_with(const Stripes& stripes, CopyOf copy, std::int64_t element);

std::int64_t elements_on(const Stripes& stripes, CopyOf copy, int rank);

}  // namespace shardwise::checkpoint
