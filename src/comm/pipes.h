#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/shared_segment.h"
#include "comm/wait.h"

namespace shardwise {

/// Each rank of a node streams bytes to each other one, through ring buffers in shared memory.
///
/// There is no thread: bytes move only while a rank is in one of these calls. No rank ever needs
/// more of another than that it has made the same post(), so waits on other transports may come
/// between.
class Pipes {
 public:
  /// A ticket says how far each peer's stream must have been read.
  using Ticket = std::vector<std::int64_t>;

  /// Collective. Returns null on all ranks if SharedSegment::open() does. Errors name the ranks by
  /// `members`, their numbers in the world.
  static std::shared_ptr<Pipes> open(Communicator& ranks, std::vector<int> members,
                                     std::int64_t bytes_per_rank, WaitPolicy policy,
                                     std::string& why_not);

  Pipes(std::unique_ptr<SharedSegment> segment, int rank, std::vector<int> members,
        std::int64_t capacity, WaitPolicy policy);

  /// Returns once all of `outgoing` is written, and the peers have room for all of `incoming`.
  /// Both are host memory, by rank. This rank's entries are ignored.
  Ticket post(std::span<const Pieces> outgoing, std::span<const Pieces> incoming);
  void wait(const Ticket& ticket);

 private:
  struct Doorbell;
  struct Ring;

  /// This is what is left of each view that has been posted.
  using Runs = std::deque<TensorView>;

  struct Inbox {
    Runs runs;
    std::int64_t expected = 0;
    std::int64_t received = 0;
  };

  [[nodiscard]] Doorbell& doorbell_of(int rank) const;
  [[nodiscard]] Ring& ring_between(int from, int to) const;

  // Each moves one piece if it can, and says whether it did.
  bool write_piece(int peer, Runs& unsent);
  bool read_piece(int peer);

  void wake(int rank) const;

  /// Calls `advance` for each peer until none `is_awaited`.
  void drive(const std::function<bool(int)>& is_awaited, const std::function<bool(int)>& advance);
  void sleep(std::uint32_t rings_seen) const;

  std::unique_ptr<SharedSegment> segment_;
  int rank_;
  int ranks_;
  std::vector<int> members_;
  std::int64_t capacity_;
  WaitPolicy policy_;
  std::vector<Inbox> inboxes_;
};

}  // namespace shardwise
