#include "engine/held_state.h"

#include <algorithm>

#include "util/digest.h"
#include "util/text.h"

namespace shardwise {

void HeldState::note_edit(std::string_view edit) { edits_ = digest(edit, edits_); }

std::string HeldState::history(std::size_t tensors) {
  clocks_.resize(std::max(tensors, clocks_.size()));
  std::int64_t step = 0;
  for (const Clock& clock : clocks_) step = std::max(step, clock.updates);
  const std::string_view bytes(reinterpret_cast<const char*>(clocks_.data()),
                               clocks_.size() * sizeof(Clock));
  return concat("optimizer state at step ", step, edits_ == 0 ? "" : ", edited", " (hash ",
                std::hex, digest(bytes, edits_), ")");
}

}  // namespace shardwise
