#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <utility>

#include "comm/communicator.h"

namespace shardwise {

/// With `overlap_step`, these are the buckets whose new weights may not have arrived yet.
///
/// The step has started every all-gather, so a wait here needs no more of any other rank. One rank
/// may read a weight alone, whatever the others do meanwhile.
class PendingWeights {
 public:
  /// A null `arrival` has happened already.
  void add(std::size_t bucket, Pending arrival) {
    if (arrival) arrivals_.emplace(bucket, std::move(arrival));
  }

  [[nodiscard]] bool empty() const { return arrivals_.empty(); }

  void wait_for(std::span<const std::size_t> buckets) {
    for (const std::size_t bucket : buckets) {
      while (const auto found = arrivals_.extract(bucket)) found.mapped()->wait();
    }
  }

  void wait_for_all() {
    while (!empty()) arrivals_.extract(arrivals_.begin()).mapped()->wait();
  }

 private:
  /// Each optimizer of a list passes over all buckets.
  std::multimap<std::size_t, Pending> arrivals_;
};

}  // namespace shardwise
