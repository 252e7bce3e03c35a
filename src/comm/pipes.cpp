#include "comm/pipes.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <ctime>

namespace shardwise {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr std::int64_t kCacheLine = 64;
/// The reader starts on a piece while the next is written.
constexpr std::int64_t kPiece = 256 << 10;
/// Sleeping and being woken costs about this much.
constexpr auto kSpin = 20us;
constexpr auto kSleep = 100ms;

TensorView bytes_from(const TensorView& view, std::int64_t first) {
  return {static_cast<std::byte*>(view.data) + first, view.bytes() - first, DType::kByte,
          view.device, view.owner};
}

}  // namespace

/// A peer rings this whenever it has moved bytes to or from this rank.
struct alignas(kCacheLine) Pipes::Doorbell {
  std::atomic<std::uint32_t> rings;
  std::atomic<std::uint32_t> is_asleep;
};

/// Its bytes follow it. The counts only grow.
struct Pipes::Ring {
  alignas(kCacheLine) std::atomic<std::int64_t> written;
  alignas(kCacheLine) std::atomic<std::int64_t> read;

  std::byte* bytes() { return reinterpret_cast<std::byte*>(this + 1); }
};

std::shared_ptr<Pipes> Pipes::open(Communicator& ranks, std::vector<int> members,
                                   std::int64_t bytes_per_rank, WaitPolicy policy,
                                   std::string& why_not) {
  const std::int64_t peers = ranks.size() - 1;
  const std::int64_t capacity =
      std::max(bytes_per_rank / peers / kCacheLine, std::int64_t{1}) * kCacheLine;
  const auto share =
      static_cast<std::int64_t>(sizeof(Doorbell) + peers * (sizeof(Ring) + capacity));
  auto segment = SharedSegment::open(ranks, share * ranks.size(), why_not);
  if (segment == nullptr) return nullptr;
  return std::make_shared<Pipes>(std::move(segment), ranks.rank(), std::move(members), capacity,
                                 std::move(policy));
}

Pipes::Pipes(std::unique_ptr<SharedSegment> segment, int rank, std::vector<int> members,
             std::int64_t capacity, WaitPolicy policy)
    : segment_(std::move(segment)),
      rank_(rank),
      ranks_(static_cast<int>(members.size())),
      members_(std::move(members)),
      capacity_(capacity),
      policy_(std::move(policy)),
      inboxes_(ranks_) {}

Pipes::Doorbell& Pipes::doorbell_of(int rank) const {
  return reinterpret_cast<Doorbell*>(segment_->data())[rank];
}

Pipes::Ring& Pipes::ring_between(int from, int to) const {
  const std::size_t index = from * (ranks_ - 1) + (to < from ? to : to - 1);
  return *reinterpret_cast<Ring*>(segment_->data() + ranks_ * sizeof(Doorbell) +
                                  index * (sizeof(Ring) + capacity_));
}

bool Pipes::write_piece(int peer, Runs& unsent) {
  if (unsent.empty()) return false;
  TensorView& rest = unsent.front();
  Ring& ring = ring_between(rank_, peer);
  const std::int64_t written = ring.written;
  const std::int64_t at = written % capacity_;
  const std::int64_t room = capacity_ - (written - ring.read);
  const std::int64_t count = std::min({rest.bytes(), room, capacity_ - at, kPiece});
  if (count == 0) return false;
  std::memcpy(ring.bytes() + at, rest.data, count);
  rest = bytes_from(rest, count);
  if (rest.size == 0) unsent.pop_front();
  ring.written = written + count;
  wake(peer);
  return true;
}

bool Pipes::read_piece(int peer) {
  Inbox& inbox = inboxes_[peer];
  if (inbox.runs.empty()) return false;
  Ring& ring = ring_between(peer, rank_);
  TensorView& rest = inbox.runs.front();
  const std::int64_t at = inbox.received % capacity_;
  const std::int64_t count =
      std::min({rest.bytes(), ring.written - inbox.received, capacity_ - at, kPiece});
  if (count == 0) return false;
  std::memcpy(rest.data, ring.bytes() + at, count);
  rest = bytes_from(rest, count);
  if (rest.size == 0) inbox.runs.pop_front();
  ring.read = inbox.received += count;
  wake(peer);
  return true;
}

void Pipes::wake(int rank) const {
  Doorbell& bell = doorbell_of(rank);
  ++bell.rings;
  if (bell.is_asleep.exchange(0) != 0) {
    syscall(SYS_futex, &bell.rings, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }
}

void Pipes::sleep(std::uint32_t rings_seen) const {
  Doorbell& bell = doorbell_of(rank_);
  for (const auto end = Clock::now() + kSpin; Clock::now() < end;) {
    if (bell.rings != rings_seen) return;
  }
  const timespec timeout{0, std::chrono::nanoseconds(kSleep).count()};
  bell.is_asleep = 1;
  syscall(SYS_futex, &bell.rings, FUTEX_WAIT, rings_seen, &timeout, nullptr, 0);
}

void Pipes::drive(const std::function<bool(int)>& is_awaited,
                  const std::function<bool(int)>& advance) {
  Wait wait(policy_, members_[rank_]);
  const auto missing = [&] {
    std::vector<int> ranks;
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer != rank_ && is_awaited(peer)) ranks.push_back(members_[peer]);
    }
    return ranks;
  };
  Clock::time_point last_progress = Clock::now();
  for (;;) {
    const std::uint32_t rings_seen = doorbell_of(rank_).rings;
    const Clock::duration stalled = Clock::now() - last_progress;
    bool is_done = true;
    for (int peer = 0; peer < ranks_; ++peer) is_done &= peer == rank_ || !is_awaited(peer);
    if (is_done) return;

    bool has_moved = false;
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      // This comes before the last look at the ring, since a rank may exit once it has written.
      const bool is_gone = stalled >= kSleep && !segment_->is_held_by(peer);
      if (advance(peer)) {
        has_moved = true;
      } else if (is_gone && is_awaited(peer)) {
        wait.fail_for_gone({members_[peer]});
      }
    }
    if (has_moved) {
      last_progress = Clock::now();
      continue;
    }
    if (stalled >= kSleep) wait.check(stalled, missing);
    sleep(rings_seen);
  }
}

Pipes::Ticket Pipes::post(std::span<const Pieces> outgoing, std::span<const Pieces> incoming) {
  Ticket ticket(ranks_);
  std::vector<Runs> unsent(ranks_);
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_) continue;
    for (const TensorView& piece : outgoing[peer]) {
      if (piece.size > 0) unsent[peer].push_back(piece);
    }
    for (const TensorView& piece : incoming[peer]) {
      if (piece.size == 0) continue;
      inboxes_[peer].runs.push_back(piece);
      ticket[peer] = inboxes_[peer].expected += piece.bytes();
    }
  }
  drive(
      [&](int peer) {
        const Inbox& inbox = inboxes_[peer];
        return !unsent[peer].empty() || inbox.expected - inbox.received > capacity_;
      },
      // Reading as late as possible leaves the bytes in the cache for whoever waits for them.
      [&](int peer) { return write_piece(peer, unsent[peer]) || read_piece(peer); });
  return ticket;
}

void Pipes::wait(const Ticket& ticket) {
  drive([&](int peer) { return inboxes_[peer].received < ticket[peer]; },
        [&](int peer) { return read_piece(peer); });
}

}  // namespace shardwise
