#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <utility>

#include "comm/communicator.h"

namespace shardwise {

/// With `overlap_step`, these are the buckets whose new weights may not have arrived yet.
///
/// The step has started every all-gather, and puts an update off only if none follows it. So a
/// wait here needs no more of any other rank, and one rank may read a weight alone.
class PendingWeights {
 public:
  /// A null `arrival` has happened already.
  void add(std::size_t bucket, Pending arrival) {
    if (arrival) arrivals_.emplace(bucket, std::move(arrival));
  }

  /// `update` runs when the bucket is needed, and returns its arrival.
  void defer(std::size_t bucket, std::function<Pending()> update) {
    updates_.emplace(bucket, std::move(update));
  }

  void update(std::span<const std::size_t> buckets) {
    for (const std::size_t bucket : buckets) {
      while (const auto found = updates_.extract(bucket)) add(bucket, found.mapped()());
    }
  }

  /// Call this before the state is used, or the gradients' sums change.
  void update_all() {
    while (!updates_.empty()) update(std::array{updates_.begin()->first});
  }

  void wait_for(std::span<const std::size_t> buckets) {
    update(buckets);
    for (const std::size_t bucket : buckets) {
      while (const auto found = arrivals_.extract(bucket)) found.mapped()->wait();
    }
  }

  void wait_for_all() {
    update_all();
    while (!arrivals_.empty()) wait_for(std::array{arrivals_.begin()->first});
  }

 private:
  // Each optimizer of a list passes over all buckets.
  std::multimap<std::size_t, std::function<Pending()>> updates_;
  std::multimap<std::size_t, Pending> arrivals_;
};

}  // namespace shardwise
