#include "support/thread_ranks.h"

#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <exception>
#include <map>
#include <mutex>
#include <numeric>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "shardwise/error.h"
#include "support/devices.h"
#include "util/text.h"

namespace shardwise::test {
namespace {

using Bytes = std::vector<std::byte>;

Bytes copy_bytes(const TensorView& view) {
  const TensorView readable = on_host(view);
  const auto* first = static_cast<const std::byte*>(readable.data);
  return {first, first + view.bytes()};
}

void write(std::span<const std::byte> bytes, const TensorView& to) {
  if (std::cmp_not_equal(bytes.size(), to.bytes())) {
    throw Error(concat(bytes.size(), " bytes were sent to a buffer of ", to.bytes()));
  }
  overwrite(to, bytes);
}

/// All ones is a NaN in every dtype.
void spoil(const TensorView& view) { overwrite(view, Bytes(view.bytes(), std::byte{0xFF})); }

void require_one_side(const TensorView& send, const TensorView& receive) {
  if (send.device != receive.device) throw Error("a collective mixes host and device memory");
}

/// One rank's side of a collective.
struct Message {
  /// Must be the same on all ranks.
  std::string call;
  Bytes bytes;
  /// For all_to_all: where each rank's run starts, and where the last one ends.
  std::vector<std::int64_t> offsets = {};

  [[nodiscard]] std::span<const std::byte> run_for(std::size_t rank) const {
    return std::span(bytes).subspan(offsets[rank], offsets[rank + 1] - offsets[rank]);
  }
};

void append(Bytes& bytes, std::span<const std::byte> more) {
  bytes.insert(bytes.end(), more.begin(), more.end());
}

// The standard library compares std::byte one at a time.
bool are_same(std::span<const std::byte> a, std::span<const std::byte> b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0);
}

Bytes with_sizes(const Pieces& pieces) {
  Bytes bytes;
  for (const TensorView& piece : pieces) {
    if (piece.device != Device::kCpu || piece.size == 0) throw Error("a piece is not allowed");
    const std::int64_t size = piece.bytes();
    append(bytes, std::as_bytes(std::span(&size, 1)));
    append(bytes, std::span(static_cast<const std::byte*>(piece.data), size));
  }
  return bytes;
}

void write_pieces(std::span<const std::byte> run, const Pieces& pieces) {
  for (const TensorView& piece : pieces) {
    std::int64_t size = 0;
    if (run.empty()) throw Error("fewer pieces were sent than are expected");
    std::memcpy(&size, run.data(), sizeof(size));
    write(run.subspan(sizeof(size), size), piece);
    run = run.subspan(sizeof(size) + size);
  }
  if (!run.empty()) throw Error("more pieces were sent than are expected");
}

/// By rank.
using Messages = std::vector<std::optional<Message>>;

/// The ranks' sum of as many numbers as fit `to`, from byte `offset` of their messages.
template <class Number>
void write_sum(const Messages& messages, std::int64_t offset, const TensorView& to) {
  std::vector<Number> total(to.bytes() / sizeof(Number));
  // Any order is allowed, so take one that the ordered reduction does not.
  for (std::size_t rank = messages.size(); rank-- > 0;) {
    for (std::size_t i = 0; i < total.size(); ++i) {
      Number term{};
      std::memcpy(&term, &messages[rank]->bytes.at(offset + i * sizeof(term)), sizeof(term));
      total[i] += term;
    }
  }
  write(std::as_bytes(std::span(total)), to);
}

/// Which threads form a communicator, and which split made it.
struct Group {
  std::vector<int> threads;
  std::string lineage;

  auto operator<=>(const Group&) const = default;
};

/// Where all threads of one run meet.
class Exchange {
 public:
  explicit Exchange(std::chrono::milliseconds timeout) : timeout_(timeout) {}

  std::shared_ptr<const Messages> post(const Group& group, std::int64_t sequence, int rank,
                                       Message message) {
    std::unique_lock lock(mutex_);
    std::shared_ptr<Messages>& slot = incomplete_[{group, sequence}];
    if (!slot) slot = std::make_shared<Messages>(group.threads.size());
    std::shared_ptr<Messages> messages = slot;
    (*messages)[rank] = std::move(message);
    if (std::ranges::all_of(*messages, &std::optional<Message>::has_value)) {
      incomplete_.erase({group, sequence});
      lock.unlock();
      changed_.notify_all();
    }
    return messages;
  }

  void await(const Group& group, const Messages& messages) {
    std::unique_lock lock(mutex_);
    const auto deadline = std::chrono::steady_clock::now() + timeout_;
    for (std::size_t rank = 0; rank < messages.size(); ++rank) {
      const auto settled = [&] { return messages[rank] || left_.contains(group.threads[rank]); };
      if (!changed_.wait_until(lock, deadline, settled)) {
        throw CommunicationError(concat("the wait for rank ", rank, " timed out"));
      }
      if (!messages[rank]) throw CommunicationError(concat("rank ", rank, " has left"));
    }
  }

  void leave(int thread) {
    const std::lock_guard lock(mutex_);
    left_.insert(thread);
    changed_.notify_all();
  }

 private:
  std::chrono::milliseconds timeout_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<Group, std::int64_t>, std::shared_ptr<Messages>> incomplete_;
  std::set<int> left_;
};

class LazyTransfer final : public Transfer {
 public:
  explicit LazyTransfer(std::function<void()> finish) : finish_(std::move(finish)) {}

  void wait() override {
    if (!std::exchange(waited_, true)) finish_();
  }

 private:
  std::function<void()> finish_;
  bool waited_ = false;
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(std::shared_ptr<Exchange> exchange, Group group, int rank)
      : exchange_(std::move(exchange)), group_(std::move(group)), rank_(rank) {}

  [[nodiscard]] std::string name() const override { return "threads"; }
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(group_.threads.size()); }

  Ranks split(std::span<const int> members) override {
    start("split", {}, [](const Messages& /*messages*/) {})->wait();
    Group part{{}, concat(group_.lineage, "/", sequence_)};
    for (const int member : members) part.threads.push_back(group_.threads.at(member));
    const auto place = static_cast<int>(std::ranges::find(members, rank_) - members.begin());
    return std::make_shared<ThreadCommunicator>(exchange_, std::move(part), place);
  }

  Pending all_to_all(const TensorView& send, std::span<const std::int64_t> send_counts,
                     const TensorView& receive,
                     std::span<const std::int64_t> receive_counts) override {
    require_one_side(send, receive);
    std::vector<std::int64_t> offsets = {0};
    for (const std::int64_t count : send_counts) {
      offsets.push_back(offsets.back() + count * item_size(send.dtype));
    }
    spoil(receive);
    const auto deliver = [receive, me = rank_,
                          counts = std::vector(receive_counts.begin(), receive_counts.end())](
                             const Messages& messages) {
      std::int64_t at = 0;
      for (std::size_t peer = 0; peer < messages.size(); at += counts[peer++]) {
        write(messages[peer]->run_for(me), receive.slice(at, counts[peer]));
      }
    };
    return start(concat("all_to_all of ", dtype_name(send.dtype)), send, deliver, offsets);
  }

  // An all-to-all carries the pieces, each behind its size, so that both ends must cut alike.
  Pending send_and_receive(std::span<const Pieces> send, std::span<const Pieces> receive) override {
    const auto packed = std::make_shared<Bytes>();
    std::vector<std::int64_t> offsets = {0};
    for (const Pieces& pieces : send) {
      append(*packed, with_sizes(pieces));
      offsets.push_back(std::ssize(*packed));
    }
    for (const Pieces& pieces : receive) std::ranges::for_each(pieces, spoil);
    const auto deliver = [sent = std::vector(send.begin(), send.end()),
                          wanted = std::vector(receive.begin(), receive.end()),
                          me = rank_](const Messages& messages) {
      for (std::size_t peer = 0; peer < messages.size(); ++peer) {
        if (!are_same(with_sizes(sent[peer]), messages[me]->run_for(peer))) {
          throw Error("a piece of send_and_receive changed before the wait");
        }
        write_pieces(messages[peer]->run_for(me), wanted[peer]);
      }
    };
    const TensorView all{packed->data(), std::ssize(*packed), DType::kByte, Device::kCpu, packed};
    return start("send_and_receive", all, deliver, offsets);
  }

  Pending all_gather(const TensorView& data) override {
    const std::int64_t share = data.size / size();
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank_) spoil(data.slice(peer * share, share));
    }
    return start(concat("all_gather of ", data.bytes(), " bytes"), data.slice(rank_ * share, share),
                 [data, share](const Messages& messages) {
                   for (std::int64_t peer = 0; peer < std::ssize(messages); ++peer) {
                     write(messages[peer]->bytes, data.slice(peer * share, share));
                   }
                 });
  }

  Pending reduce_scatter(const TensorView& send, const TensorView& receive) override {
    require_one_side(send, receive);
    spoil(receive);
    return start(concat("reduce_scatter of ", send.bytes(), " bytes"), send,
                 [send, receive, me = rank_](const Messages& messages) {
                   spoil(send);
                   write_sum<float>(messages, me * receive.bytes(), receive);
                 });
  }

  Pending sum_integers(const TensorView& data) override {
    return start(concat("sum_integers of ", data.bytes(), " bytes"), data,
                 [data](const Messages& messages) { write_sum<std::uint64_t>(messages, 0, data); });
  }

  Pending broadcast(const TensorView& data, int root) override {
    if (rank_ != root) spoil(data);
    return start(concat("broadcast of ", data.bytes(), " bytes from ", root), data,
                 [data, root](const Messages& messages) { write(messages[root]->bytes, data); });
  }

 private:
  Pending start(const std::string& call, const TensorView& send,
                const std::function<void(const Messages&)>& deliver,
                std::vector<std::int64_t> offsets = {}) {
    const std::shared_ptr<const Messages> messages =
        exchange_->post(group_, sequence_++, rank_, {call, copy_bytes(send), std::move(offsets)});
    return std::make_unique<LazyTransfer>(
        [call, send, deliver, messages, exchange = exchange_, group = group_, me = rank_] {
          exchange->await(group, *messages);
          for (const std::optional<Message>& other : *messages) {
            if (other->call != call) throw Error(concat(call, " met ", other->call));
          }
          if (!are_same(copy_bytes(send), (*messages)[me]->bytes)) {
            throw Error(concat("the buffer of ", call, " changed before the wait"));
          }
          deliver(*messages);
        });
  }

  std::shared_ptr<Exchange> exchange_;
  Group group_;
  int rank_;
  std::int64_t sequence_ = 0;
};

}  // namespace

void for_each_rank(int count, const std::function<void(const Ranks&)>& work,
                   std::chrono::milliseconds timeout) {
  const auto exchange = std::make_shared<Exchange>(timeout);
  Group world{std::vector<int>(count), "world"};
  std::iota(world.threads.begin(), world.threads.end(), 0);

  std::vector<std::exception_ptr> errors(2 * world.threads.size());  // Causes, then consequences.
  std::vector<std::thread> threads;
  for (const int rank : world.threads) {
    threads.emplace_back([&, rank] {
      // There are more ranks than cores, so one that wakes should not interrupt another.
      const sched_param priority{};
      sched_setscheduler(0, SCHED_BATCH, &priority);
      try {
        work(std::make_shared<ThreadCommunicator>(exchange, world, rank));
      } catch (const CommunicationError&) {
        errors[count + rank] = std::current_exception();
      } catch (...) {
        errors[rank] = std::current_exception();
      }
      exchange->leave(rank);
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace shardwise::test
