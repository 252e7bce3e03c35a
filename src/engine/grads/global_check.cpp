#include "engine/grads/global_check.h"

#include <algorithm>
#include <array>
#include <bit>

#include "comm/messages.h"

namespace shardwise {

GlobalCheck check_globally(const EngineContext& context, const ExactSum& squares, int mine, int gradients,
                           const std::vector<bool>& present) {
  using Words = std::array<std::int64_t, ExactSum::kWords>;
  auto words = std::bit_cast<Words>(squares);
  std::vector<std::int64_t> message(words.size() * gradients);
  std::ranges::copy(words, &message[words.size() * mine]);
  message.insert(message.end(), present.begin(), present.end());
  message = sum_values(*context.dp_group, std::move(message));

  GlobalCheck check;
  check.present.assign(message.end() - std::ssize(present), message.end());
  message.resize(message.size() - present.size());
  message = sum_values(*context.pp_group, std::move(message));
  auto next = message.begin();
  for (int gradient = 0; gradient < gradients; ++gradient, next += words.size()) {
    std::copy_n(next, words.size(), words.begin());
    check.squares.push_back(std::bit_cast<ExactSum>(words).value());
  }
  return check;
}

}  // namespace shardwise
