// Stripes say which rank's file has which elements of an array, without listing them.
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

/// A stripe deals consecutive elements to `ranks` round-robin, `chunk` at a time, as if `skip` had
/// been dealt before. An array with several copies gives each an equal run of `ranks`.
struct Stripe {
  Range elements;
  RankList ranks;
  std::int64_t chunk = 1;
  std::int64_t skip = 0;
};

/// An array's stripes are in order, and hold each of its elements once.
using Stripes = std::vector<Stripe>;

/// This names one of `count` arrays that are cut alike.
struct CopyOf {
  int number = 0;
  int count = 1;
};

/// Returns the stripes of an array that one rank has in full.
Stripes on_one_rank(std::int64_t size, int rank);

/// Returns each tensor's stripes, where each bucket is cut equally among `ranks`, or among each
/// copy's run of them. Buckets of one size make one stripe, so their number does not matter.
std::map<std::size_t, Stripes> stripes_of(std::span<const Bucket> buckets, const RankList& ranks,
                                          int copies = 1);

int rank_with(const Stripes& stripes, CopyOf copy, std::int64_t element);

std::int64_t elements_on(const Stripes& stripes, CopyOf copy, int rank);

}  // namespace shardwise::checkpoint
