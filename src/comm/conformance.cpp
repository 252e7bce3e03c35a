#include "comm/conformance.h"

#include <array>
#include <numeric>
#include <vector>

#include "comm/messages.h"
#include "shardwise/error.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

void require(bool holds, std::string_view what) {
  if (!holds) throw Error(concat("the transport is wrong: ", what));
}

template <class T>
TensorView owned(std::vector<T> values, DType dtype) {
  const auto kept = std::make_shared<std::vector<T>>(std::move(values));
  return {kept->data(), static_cast<std::int64_t>(kept->size()), dtype, Device::kCpu, kept};
}

template <class T>
std::vector<T> contents(const TensorView& view) {
  return {static_cast<T*>(view.data), static_cast<T*>(view.data) + view.size};
}

void uneven_all_to_all(Communicator& ranks) {
  // These are NaNs in bf16: a transport must move bits, not numbers.
  const auto label = [](int from, int to) {
    return static_cast<std::uint16_t>(0x7F81 + (8 * from + to) % 127);
  };
  const auto count = [](int from, int to) { return (2 * from + to) % 4; };
  const int me = ranks.rank();
  std::vector<std::uint16_t> outgoing;
  std::vector<std::uint16_t> expected;
  std::vector<std::int64_t> send_counts;
  std::vector<std::int64_t> receive_counts;
  for (int peer = 0; peer < ranks.size(); ++peer) {
    outgoing.insert(outgoing.end(), send_counts.emplace_back(count(me, peer)), label(me, peer));
    expected.insert(expected.end(), receive_counts.emplace_back(count(peer, me)), label(peer, me));
  }
  const TensorView incoming = owned(std::vector<std::uint16_t>(expected.size()), DType::kBFloat16);
  ranks.all_to_all(owned(outgoing, DType::kBFloat16), send_counts, incoming, receive_counts)
      ->wait();
  require(contents<std::uint16_t>(incoming) == expected, "all_to_all misplaced data");
}

void pieces_arrive_in_order(Communicator& ranks) {
  const auto pieces = [](int from, int to, bool filled) {
    Pieces made;
    for (int number = 0; from != to && number < (from + 2 * to) % 4; ++number) {
      const auto label = static_cast<float>(100 * from + 10 * to + number);
      made.push_back(owned(std::vector(1 + 50'000 * number, filled ? label : -1), DType::kFloat32));
    }
    return made;
  };
  std::vector<Pieces> outgoing;
  std::vector<Pieces> incoming;
  for (int peer = 0; peer < ranks.size(); ++peer) {
    outgoing.push_back(pieces(ranks.rank(), peer, true));
    incoming.push_back(pieces(peer, ranks.rank(), false));
  }
  ranks.send_and_receive(outgoing, incoming)->wait();
  for (int peer = 0; peer < ranks.size(); ++peer) {
    require(mapped(incoming[peer], contents<float>) ==
                mapped(pieces(peer, ranks.rank(), true), contents<float>),
            "send_and_receive misplaced data");
  }
}

void all_gather_in_rank_order(Communicator& ranks) {
  std::vector<int> expected(ranks.size());
  std::iota(expected.begin(), expected.end(), 0);
  require(gather_values(ranks, ranks.rank()) == expected, "all_gather misplaced data");
}

void reduce_scatter_sums(Communicator& ranks) {
  const int count = ranks.size();
  std::vector<float> terms;
  for (int peer = 0; peer < count; ++peer) {
    terms.insert(terms.end(), 3, static_cast<float>((peer + 1) * (ranks.rank() + 1)));
  }
  const TensorView total = owned(std::vector<float>(3, -1), DType::kFloat32);
  ranks.reduce_scatter(owned(terms, DType::kFloat32), total)->wait();
  const int expected = (ranks.rank() + 1) * count * (count + 1) / 2;
  require(contents<float>(total) == std::vector(3, static_cast<float>(expected)),
          "reduce_scatter gave another sum");
}

void integers_sum_exactly(Communicator& ranks) {
  constexpr std::int64_t kBeyondDouble = (std::int64_t{1} << 54) + 1;
  const std::int64_t count = ranks.size();
  require(sum_values<std::int64_t>(ranks, {kBeyondDouble, ranks.rank()}) ==
              std::vector{kBeyondDouble * count, count * (count - 1) / 2},
          "sum_integers gave another sum");
}

void broadcast_from_any_root(Communicator& ranks) {
  for (int root = 0; root < ranks.size(); ++root) {
    require(broadcast_text(ranks, concat("from ", ranks.rank()), root) == concat("from ", root),
            "broadcast gave other data");
  }
}

void empty_buffers_pass(Communicator& ranks) {
  const TensorView nothing;
  const std::vector<std::int64_t> none(ranks.size());
  ranks.all_to_all(nothing, none, nothing, none)->wait();
  const std::vector<Pieces> no_pieces(ranks.size());
  ranks.send_and_receive(no_pieces, no_pieces)->wait();
  ranks.all_gather(nothing)->wait();
  ranks.reduce_scatter(nothing, nothing)->wait();
  ranks.sum_integers(nothing)->wait();
  ranks.broadcast(nothing, 0)->wait();
  all_gather_in_rank_order(ranks);
}

void transfers_overlap(Communicator& ranks) {
  constexpr std::int64_t kShare = 100'000;  // More than a socket's buffer holds.
  const std::vector<std::int64_t> even(ranks.size(), kShare);
  const auto filled = [&](int label) {
    return owned(std::vector(kShare * ranks.size(), static_cast<float>(label)), DType::kFloat32);
  };
  std::vector<TensorView> results;
  std::vector<Pending> transfers;
  for (int number = 0; number < 4; ++number) {
    const TensorView mine = filled(10 * ranks.rank() + number);
    results.push_back(number % 2 == 0 ? mine : filled(-1));
    transfers.push_back(number % 2 == 0 ? ranks.all_gather(mine)
                                        : ranks.all_to_all(mine, even, results.back(), even));
  }
  all_gather_in_rank_order(ranks);
  for (int number = 0; number < 4; ++number) {
    transfers[number]->wait();
    for (int peer = 0; peer < ranks.size(); ++peer) {
      require(contents<float>(results[number].slice(peer * kShare, kShare)) ==
                  std::vector(kShare, static_cast<float>(10 * peer + number)),
              "overlapping transfers mixed their data");
    }
  }
}

void subgroups_are_separate(Communicator& ranks) {
  std::vector<int> members;
  for (int rank = ranks.rank() % 2; rank < ranks.size(); rank += 2) members.push_back(rank);
  const std::shared_ptr<Communicator> half = ranks.split(members);
  require(half->rank() == ranks.rank() / 2, "split gave another rank");
  if (ranks.rank() % 2 == 0) all_gather_in_rank_order(*half);
  require(gather_values(*half, ranks.rank()) == members, "split gave other members");
}

}  // namespace

std::span<const ConformanceCheck> conformance_checks() {
  static constexpr auto kChecks = std::to_array<ConformanceCheck>({
      {"uneven_all_to_all", uneven_all_to_all},
      {"pieces_arrive_in_order", pieces_arrive_in_order},
      {"all_gather_in_rank_order", all_gather_in_rank_order},
      {"reduce_scatter_sums", reduce_scatter_sums},
      {"integers_sum_exactly", integers_sum_exactly},
      {"broadcast_from_any_root", broadcast_from_any_root},
      {"empty_buffers_pass", empty_buffers_pass},
      {"transfers_overlap", transfers_overlap},
      {"subgroups_are_separate", subgroups_are_separate},
  });
  return kChecks;
}

}  // namespace shardwise
