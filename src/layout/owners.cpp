#include "layout/owners.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <tuple>

namespace shardwise {

std::vector<int> assign_owners(std::span<const Shape> shapes, std::vector<std::int64_t>& loads) {
  // The largest go first, so that the small ones can even out what those left uneven.
  std::map<std::pair<std::int64_t, Shape>, std::vector<std::size_t>, std::greater<>> alike;
  for (std::size_t tensor = 0; tensor < shapes.size(); ++tensor) {
    const Shape& shape = shapes[tensor];
    const auto size = std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
    alike[{size, shape}].push_back(tensor);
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

}  // namespace shardwise
