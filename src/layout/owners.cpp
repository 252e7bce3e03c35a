#include "layout/owners.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <optional>
#include <tuple>

namespace shardwise {
namespace {

/// This is what one owner has. Tensors of equal cost are listed together, which keeps the search
/// short however many layers there are.
struct Share {
  TensorCost total;
  std::map<TensorCost, std::vector<std::size_t>> tensors;

  void add(const TensorCost& cost, std::size_t tensor) {
    total = {total.work + cost.work, total.bytes + cost.bytes};
    tensors[cost].push_back(tensor);
  }

  std::size_t remove(const TensorCost& cost) {
    total = {total.work - cost.work, total.bytes - cost.bytes};
    const std::size_t tensor = tensors.at(cost).back();
    tensors[cost].pop_back();
    if (tensors[cost].empty()) tensors.erase(cost);
    return tensor;
  }
};

/// The busiest owner gives a tensor to its partner, and may take one back.
struct Trade {
  int partner = 0;
  TensorCost given;
  std::optional<TensorCost> taken;
};

/// Returns the trade that leaves the busier of the two with least work, if any is a gain.
std::optional<Trade> best_trade(std::span<const Share> shares, const Share& busiest,
                                std::int64_t most_bytes) {
  std::optional<Trade> best;
  std::int64_t least = busiest.total.work;
  const auto consider = [&](const Trade& trade) {
    const TensorCost& partner = shares[trade.partner].total;
    const TensorCost taken = trade.taken.value_or(TensorCost{});
    const std::int64_t work = trade.given.work - taken.work;
    const std::int64_t bytes = trade.given.bytes - taken.bytes;
    const std::int64_t after = std::max(busiest.total.work - work, partner.work + work);
    const bool fits = std::max(busiest.total.bytes - bytes, partner.bytes + bytes) <= most_bytes;
    if (fits && after < least) std::tie(best, least) = std::pair(trade, after);
  };
  for (int partner = 0; partner < std::ssize(shares); ++partner) {
    for (const auto& given : busiest.tensors) {
      consider({partner, given.first, std::nullopt});
      for (const auto& taken : shares[partner].tensors)
        consider({partner, given.first, taken.first});
    }
  }
  return best;
}

}  // namespace

std::vector<int> assign_owners(std::span<const Shape> shapes, std::vector<std::int64_t>& loads) {
  // The largest go first, so that the small ones can even out what those left uneven.
  std::map<std::pair<std::int64_t, Shape>, std::vector<std::size_t>, std::greater<>> alike;
  for (std::size_t tensor = 0; tensor < shapes.size(); ++tensor) {
    alike[{size_of(shapes[tensor]), shapes[tensor]}].push_back(tensor);
  }

  std::vector<int> owners(shapes.size());
  std::vector<int> least_loaded(loads.size());
  std::vector<std::int64_t> factored(loads.size());
  for (const auto& [kind, tensors] : alike) {
    const Shape& shape = kind.second;
    const std::int64_t limit = std::ranges::min(loads) + alike.begin()->first.first - kind.first;
    std::iota(least_loaded.begin(), least_loaded.end(), 0);
    std::ranges::stable_sort(least_loaded, {}, [&](int owner) {
      const bool full = loads[owner] > limit;
      return std::tuple(full, full || shape.size() > 1 ? 0 : factored[owner], loads[owner]);
    });
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const int owner = least_loaded[i % least_loaded.size()];
      owners[tensors[i]] = owner;
      loads[owner] += kind.first;
      factored[owner] += std::reduce(shape.begin(), shape.end());
    }
  }
  return owners;
}

TensorCost highest_cost(std::span<const int> owners, std::span<const TensorCost> costs, int count) {
  std::vector<std::int64_t> work(count);
  std::vector<std::int64_t> bytes(count);
  for (std::size_t tensor = 0; tensor < owners.size(); ++tensor) {
    work[owners[tensor]] += costs[tensor].work;
    bytes[owners[tensor]] += costs[tensor].bytes;
  }
  return {std::ranges::max(work), std::ranges::max(bytes)};
}

std::vector<int> balance_owners(std::span<const int> owners, std::span<const TensorCost> costs,
                                int count) {
  const TensorCost before = highest_cost(owners, costs, count);
  std::vector<Share> shares(count);
  for (std::size_t t = 0; t < owners.size(); ++t) shares[owners[t]].add(costs[t], t);

  std::vector<int> balanced(owners.begin(), owners.end());
  for (std::size_t round = 0; round < 2 * owners.size(); ++round) {
    const auto busiest =
        std::ranges::max_element(shares, {}, [](const Share& share) { return share.total.work; });
    const auto trade = best_trade(shares, *busiest, before.bytes + before.bytes / 10);
    if (!trade) break;
    const auto hand = [&](const TensorCost& cost, int from, int to) {
      const std::size_t tensor = shares[from].remove(cost);
      shares[to].add(cost, tensor);
      balanced[tensor] = to;
    };
    const auto giver = static_cast<int>(busiest - shares.begin());
    hand(trade->given, giver, trade->partner);
    if (trade->taken) hand(*trade->taken, trade->partner, giver);
  }
  const bool gains = highest_cost(balanced, costs, count).work <= before.work - before.work / 20;
  return gains ? balanced : std::vector(owners.begin(), owners.end());
}

}  // namespace shardwise
