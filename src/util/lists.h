// These helpers stand in for <ranges>' views, which clang-tidy 14 cannot parse.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <type_traits>
#include <vector>

namespace shardwise {

template <class Items, class Value>
bool contains(const Items& items, const Value& value) {
  return std::find(items.begin(), items.end(), value) != items.end();
}

template <class Items>
bool are_equal(const Items& items) {
  return std::adjacent_find(items.begin(), items.end(), std::not_equal_to()) == items.end();
}

template <class Item, class Items>
void extend(std::vector<Item>& list, const Items& more) {
  list.insert(list.end(), more.begin(), more.end());
}

/// Returns `function(item)` for each item, in order.
template <class Items, class Function>
auto mapped(Items&& items, const Function& function) {
  std::vector<std::decay_t<decltype(std::invoke(function, *items.begin()))>> results;
  results.reserve(items.size());
  for (auto&& item : items) results.push_back(std::invoke(function, item));
  return results;
}

/// Returns the sum of `term(item)` over the items, added in order.
template <class Items, class Term>
auto sum_over(const Items& items, const Term& term) {
  std::decay_t<decltype(std::invoke(term, *items.begin()))> total{};
  for (const auto& item : items) total += std::invoke(term, item);
  return total;
}

/// Returns the indices of the items that pass `test`; by default, of the flags that are set.
template <class Items, class Test = std::identity>
std::vector<std::size_t> where(const Items& items, const Test& test = {}) {
  std::vector<std::size_t> indices;
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (test(items[i])) indices.push_back(i);
  }
  return indices;
}

}  // namespace shardwise
