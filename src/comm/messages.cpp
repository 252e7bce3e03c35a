#include "comm/messages.h"

#include <numeric>
#include <sstream>

#include "util/digest.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {

std::vector<bool> any_of_ranks(Communicator& ranks, const std::vector<bool>& mine) {
  const auto counts = sum_values(ranks, std::vector<std::int64_t>(mine.begin(), mine.end()));
  return {counts.begin(), counts.end()};
}

std::vector<std::string> gather_texts(Communicator& ranks, const std::string& mine) {
  const std::vector<std::size_t> sizes = gather_values(ranks, mine.size());
  const std::size_t longest = std::ranges::max(sizes);
  std::vector<std::string> texts(sizes.size());
  if (longest == 0) return texts;

  std::vector<char> padded(mine.begin(), mine.end());
  padded.resize(longest);
  padded = gather_lists(ranks, padded);
  for (std::size_t rank = 0; rank < sizes.size(); ++rank) {
    texts[rank].assign(padded.data() + longest * rank, sizes[rank]);
  }
  return texts;
}

std::vector<std::string> gather_texts_on_first(Communicator& ranks, const std::string& mine) {
  std::vector<std::int64_t> send_counts(ranks.size());
  send_counts[0] = std::ssize(mine);
  std::vector<std::int64_t> counts = gather_values(ranks, send_counts[0]);
  if (ranks.rank() != 0) std::ranges::fill(counts, 0);
  const std::int64_t total = std::accumulate(counts.begin(), counts.end(), std::int64_t{0});

  std::vector<char> message(mine.begin(), mine.end());
  message.resize(mine.size() + total);
  message = exchange_values(std::move(message), [&](const TensorView& bytes) {
    return ranks.all_to_all(bytes.slice(0, send_counts[0]), send_counts,
                            bytes.slice(send_counts[0], total), counts);
  });

  std::vector<std::string> texts;
  const char* next = message.data() + mine.size();
  for (const std::int64_t count : counts) {
    if (count > 0) texts.emplace_back(next, count);
    next += count;
  }
  return texts;
}

std::string broadcast_text(Communicator& ranks, const std::string& text, int root) {
  std::vector<char> letters(text.begin(), text.end());
  letters.resize(gather_values(ranks, text.size())[root]);
  letters = exchange_values(std::move(letters),
                            [&](const TensorView& bytes) { return ranks.broadcast(bytes, root); });
  return {letters.begin(), letters.end()};
}

std::string first_error(Communicator& ranks, const std::string& error_text) {
  const std::vector<std::string> errors = gather_texts(ranks, error_text);
  const auto first = std::ranges::find_if_not(errors, &std::string::empty);
  if (first == errors.end()) return "";
  const auto affected = where(errors, [&](const std::string& error) { return error == *first; });
  if (affected.size() == errors.size()) return *first;
  return concat("on ", listed("rank", affected), ": ", *first);
}

void raise_on_all_ranks(Communicator& ranks, const std::string& error_text) {
  const std::string message = first_error(ranks, error_text);
  if (!message.empty()) throw InvalidInput(message);
}

void require_agreement(Communicator& ranks, const std::vector<std::string>& lines) {
  const std::string mine = join(lines, "\n");
  const std::vector<std::uint64_t> digests = gather_values(ranks, digest(mine));
  const auto odd = std::ranges::find_if(digests, [&](auto value) { return value != digests[0]; });
  if (odd == digests.end()) return;

  const auto odd_rank = static_cast<int>(odd - digests.begin());
  std::istringstream first(broadcast_text(ranks, mine, 0));
  std::istringstream second(broadcast_text(ranks, mine, odd_rank));
  std::string first_line;
  std::string second_line;
  while (first_line == second_line && (first || second)) {
    if (!std::getline(first, first_line)) first_line = "nothing more";
    if (!std::getline(second, second_line)) second_line = "nothing more";
  }
  throw InvalidInput(concat("the ranks differ: rank 0 has ", first_line, ", but rank ", odd_rank,
                            " has ", second_line,
                            ". Every rank needs the same model, optimizer and options"));
}

}  // namespace shardwise
