#include "engine/context/host_message.h"

#include <utility>

#include "util/lists.h"

namespace shardwise {

HostMessage::HostMessage(std::span<const Segment> segments, DType dtype, const FullTensorOf& full,
                         BufferPool& buffers) {
  // Copying this many elements takes about as long as a call of Gloo's from Python.
  constexpr std::int64_t kLarge = 1 << 16;
  const auto is_large = [](const Segment& s) { return s.size() >= kLarge; };
  places = mapped(segments, [&](const Segment& s) { return elements_of(full(s.tensor), s); });
  const auto stays = [&](std::size_t i) {
    return is_large(segments[i]) && places[i].data != nullptr && places[i].dtype == dtype;
  };

  std::int64_t small = 0;
  std::int64_t large = 0;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    if (!stays(i)) (is_large(segments[i]) ? large : small) += segments[i].size();
  }
  const TensorView buffer =
      small + large > 0 ? buffers.take_as_state(dtype, small + large) : TensorView{};
  std::int64_t next_small = 0;
  std::int64_t next_large = small;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    if (!stays(i)) {
      std::int64_t& next = is_large(segments[i]) ? next_large : next_small;
      const TensorView room = buffer.slice(next, segments[i].size());
      packing.push_back({room, std::exchange(places[i], room)});
      next += room.size;
    }
    if (is_large(segments[i])) pieces.push_back(places[i]);
  }
  if (small > 0) pieces.push_back(buffer.slice(0, small));
}

}  // namespace shardwise
