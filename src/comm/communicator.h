#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardwise/tensor.h"

namespace shardwise {

/// A transfer keeps a running collective's buffers alive. Leave them alone until wait() returns.
class Transfer {
 public:
  virtual ~Transfer() = default;

  /// Throws CommunicationError if a rank died or the time-out passed.
  virtual void wait() = 0;
};

using Pending = std::unique_ptr<Transfer>;

/// Returns a transfer whose wait() calls `finish`.
template <class Finish>
Pending make_transfer(Finish finish) {
  struct Calling final : Transfer {
    explicit Calling(Finish&& given) : call(std::move(given)) {}
    void wait() override { call(); }
    Finish call;
  };
  return std::make_unique<Calling>(std::move(finish));
}

/// Returns a transfer whose wait() waits for `transfer`, if there is one, and then calls `finish`.
template <class Finish>
Pending followed_by(Pending transfer, Finish finish) {
  return make_transfer([first = std::move(transfer), then = std::move(finish)] {
    if (first) first->wait();
    then();
  });
}

/// These views travel to or from one rank, one after the other.
using Pieces = std::vector<TensorView>;

/// This is a process group. All ranks start the same collectives in the same order, and several may
/// be under way at once. Any buffer may be empty. comm/conformance.h holds every transport to this.
class Communicator {
 public:
  virtual ~Communicator() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// All ranks call, each with the ascending `members` of the subgroup that it is in.
  virtual std::shared_ptr<Communicator> split(std::span<const int> members) = 0;

  /// Rank r gets the r-th run of `send`. Counts are in elements, and the runs have no gaps.
  virtual Pending all_to_all(const TensorView& send, std::span<const std::int64_t> send_counts,
                             const TensorView& receive,
                             std::span<const std::int64_t> receive_counts) = 0;

  /// This is an all-to-all of host memory that needs no packing. Both lists are indexed by rank.
  /// The two ends must cut their bytes alike, no piece may be empty, and none is for this rank.
  virtual Pending send_and_receive(std::span<const Pieces> send,
                                   std::span<const Pieces> receive) = 0;

  /// This works in place: rank r contributes the r-th of size() equal shares of `data`.
  virtual Pending all_gather(const TensorView& data) = 0;

  /// Rank r receives the r-th share of the ranks' fp32 sum, added in any order. `send` is spoilt.
  virtual Pending reduce_scatter(const TensorView& send, const TensorView& receive) = 0;

  /// All-reduces `data` in place. It is added as 64-bit integers.
  virtual Pending sum_integers(const TensorView& data) = 0;

  virtual Pending broadcast(const TensorView& data, int root) = 0;

  /// A collective on a GPU may fail after its wait() has returned, and leave any values behind.
  /// This throws CommunicationError if one has, so call it before acting on what was read there.
  virtual void require_intact() {}
};

/// Returns the communicator of a process that runs alone.
std::shared_ptr<Communicator> single_rank();

struct Traffic {
  /// Collectives count as their bandwidth-optimal algorithms would send them, without the
  /// transport's own framing.
  std::int64_t bytes_sent = 0;
  /// The caller has spent this long in starting collectives and in waiting for them.
  std::chrono::duration<double> waited{0};
};

/// Adds to `traffic` what this rank does on `inner` and its subgroups.
std::shared_ptr<Communicator> metered(std::shared_ptr<Communicator> inner,
                                      std::shared_ptr<Traffic> traffic);

}  // namespace shardwise
