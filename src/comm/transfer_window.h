#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <utility>

#include "comm/communicator.h"

namespace shardwise {

/// This holds the transfers in flight, each with what to do when it arrives. Only a few may be in
/// flight at once, which bounds their memory.
class TransferWindow {
 public:
  /// This many stay in flight, besides the one that is being started.
  explicit TransferWindow(std::size_t depth = 2) : depth_(depth) {}

  /// A null `transfer` has arrived already.
  void push(Pending transfer, std::function<void()> on_arrival = {}) {
    entries_.push_back({std::move(transfer), std::move(on_arrival)});
    if (entries_.size() > depth_) finish_oldest();
  }

  void drain() {
    while (!entries_.empty()) finish_oldest();
  }

 private:
  struct Entry {
    Pending transfer;
    std::function<void()> on_arrival;
  };

  void finish_oldest() {
    const Entry oldest = std::move(entries_.front());
    entries_.pop_front();
    if (oldest.transfer) oldest.transfer->wait();
    if (oldest.on_arrival) oldest.on_arrival();
  }

  std::size_t depth_;
  std::deque<Entry> entries_;
};

}  // namespace shardwise
