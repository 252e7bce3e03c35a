// Ranks keep in step through these small blocking collectives on CPU values.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "comm/communicator.h"
#include "util/errors.h"

namespace shardwise {

/// If a collective fails, the transport may still write to its values. So they belong to the view,
/// and not to the caller's stack.
template <class T>
TensorView shared_bytes(const std::shared_ptr<std::vector<T>>& values) {
  static_assert(std::is_trivially_copyable_v<T>);
  const auto bytes = static_cast<std::int64_t>(values->size() * sizeof(T));
  return {values->data(), bytes, DType::kByte, Device::kCpu, values};
}

/// Runs `collective` on the bytes of `values`.
template <class T, class Collective>
std::vector<T> exchange_values(std::vector<T> values, const Collective& collective) {
  const auto owned = std::make_shared<std::vector<T>>(std::move(values));
  collective(shared_bytes(owned))->wait();
  return std::move(*owned);
}

/// Returns every rank's list, all of one length, end to end.
template <class T>
std::vector<T> gather_lists(Communicator& ranks, const std::vector<T>& mine) {
  std::vector<T> all(mine.size() * ranks.size());
  std::ranges::copy(mine, all.data() + mine.size() * ranks.rank());
  return exchange_values(std::move(all),
                         [&](const TensorView& bytes) { return ranks.all_gather(bytes); });
}

/// Returns every rank's value.
template <class T>
std::vector<T> gather_values(Communicator& ranks, const T& mine) {
  return gather_lists(ranks, std::vector<T>{mine});
}

/// Returns the ranks' sum of values that consist of 64-bit integers.
template <class T>
std::vector<T> sum_values(Communicator& ranks, std::vector<T> mine) {
  static_assert(sizeof(T) % sizeof(std::int64_t) == 0);
  return exchange_values(std::move(mine),
                         [&](const TensorView& bytes) { return ranks.sum_integers(bytes); });
}

/// Each flag of the result is set if it is set on any rank.
std::vector<bool> any_of_ranks(Communicator& ranks, const std::vector<bool>& mine);

std::vector<std::string> gather_texts(Communicator& ranks, const std::string& mine);

/// Rank 0 gets the texts that are not empty, and the other ranks get nothing.
std::vector<std::string> gather_texts_on_first(Communicator& ranks, const std::string& mine);

std::string broadcast_text(Communicator& ranks, const std::string& text, int root);

/// Returns the first non-empty `error_text` and the ranks that have it, or an empty text.
std::string first_error(Communicator& ranks, const std::string& error_text);

/// Throws InvalidInput on all ranks if `error_text` is not empty on any.
void raise_on_all_ranks(Communicator& ranks, const std::string& error_text);

/// Runs `work`, and throws InvalidInput on all ranks if it throws `Caught` on any.
template <class Caught = InvalidInput, class Work>
void try_on_all_ranks(Communicator& ranks, const Work& work) {
  raise_on_all_ranks(ranks, error_from<Caught>(work));
}

/// Throws InvalidInput on all ranks, quoting the first difference, unless all give the same lines.
void require_agreement(Communicator& ranks, const std::vector<std::string>& lines);

}  // namespace shardwise
