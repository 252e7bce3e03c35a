// A trace lists what one rank's host queues and waits for, in order. It has no times.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

namespace shardwise::schedule {

inline constexpr int kRanksPerNode = 8;

/// The step after the warm-up is counted. One more follows, whose forward its gathers may overlap.
inline constexpr std::size_t kWarmUpSteps = 4;
inline constexpr std::size_t kRecordedSteps = kWarmUpSteps + 2;

/// The model runs on kCompute. Collectives have a further stream, which no event names.
enum class Stream : std::uint8_t { kCompute, kSide, kDownload, kUpload };
inline constexpr std::size_t kStreams = 4;

/// This is a position in Trace::events.
using EventId = std::size_t;

/// These are matrix products of the model's forward or backward. Lookups and norms are too short to
/// hide anything, so they are left out.
struct Compute {
  double flops = 0;
};

/// This is any other launch. It reads and writes `bytes` in all.
struct Kernel {
  Stream stream = Stream::kCompute;
  std::int64_t bytes = 0;
};

/// Collectives on device memory run one after another, as NCCL's do. Each starts after all that is
/// queued on the caller's stream.
struct Collective {
  enum class Kind : std::uint8_t { kAllGather, kReduceScatter, kAllToAll, kAllReduce, kBroadcast };

  Kind kind = Kind::kAllGather;
  int ranks = 1;
  /// This is the size of the whole tensor, or for an all-to-all of what goes to other ranks.
  std::int64_t bytes = 0;
  /// A collective on host memory has none.
  std::optional<Stream> caller = {};

  [[nodiscard]] bool is_on_device() const { return caller.has_value(); }

  /// Returns what one rank sends under a bandwidth-optimal algorithm.
  [[nodiscard]] std::int64_t bytes_sent() const {
    if (kind == Kind::kAllToAll || kind == Kind::kBroadcast) return bytes;
    return (kind == Kind::kAllReduce ? 2 : 1) * bytes * (ranks - 1) / ranks;
  }
};

/// This is a point in a stream, like a CUDA event.
struct Mark {
  Stream stream = Stream::kCompute;
};

/// The stream goes on only after a mark or a collective. The host does not wait.
struct StreamWait {
  Stream stream = Stream::kCompute;
  EventId event = 0;
};

/// The host waits for a mark, or for a collective on host memory.
struct HostWait {
  EventId event = 0;
};

using Event = std::variant<Compute, Kernel, Collective, Mark, StreamWait, HostWait>;

struct Trace {
  std::vector<Event> events;
  /// Each step starts with its forward, and ends where the next one starts.
  std::vector<EventId> step_starts;
  /// This is the caller's stream, as torch.cuda.current_stream() would give it.
  Stream current_stream = Stream::kCompute;

  EventId add(const Event& event) {
    events.push_back(event);
    return events.size() - 1;
  }

  void begin_step() { step_starts.push_back(events.size()); }

  /// What is queued on `later` from now on waits for all that is on `earlier` now.
  void wait_stream(Stream later, Stream earlier) { add(StreamWait{later, add(Mark{earlier})}); }

  template <class Kind>
  [[nodiscard]] const Kind* get_if(EventId event) const {
    return std::get_if<Kind>(&events[event]);
  }
};

}  // namespace shardwise::schedule
