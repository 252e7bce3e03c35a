#include "schedule/counts.h"

#include <algorithm>
#include <array>
#include <vector>

namespace shardwise::schedule {
namespace {

/// Flags each event that is a data collective with model compute beside it.
std::vector<bool> find_overlapped(const Trace& trace) {
  // Data collectives end in order, so one position tells which of them something comes after: all
  // that lie before it in the trace.
  std::vector<EventId> event_follows(trace.events.size());
  std::array<EventId, kStreams> stream_follows = {};
  EventId host_follows = 0;
  const auto follows = [&](Stream stream) -> EventId& {
    EventId& position = stream_follows[static_cast<std::size_t>(stream)];
    return position = std::max(position, host_follows);
  };

  std::vector<bool> overlapped(trace.events.size());
  EventId last_compute = 0;
  for (EventId id = 0; id < trace.events.size(); ++id) {
    if (const auto* collective = trace.get_if<Collective>(id)) {
      if (collective->is_on_device()) event_follows[id] = id + 1;
    } else if (const auto* mark = trace.get_if<Mark>(id)) {
      event_follows[id] = follows(mark->stream);
    } else if (const auto* wait = trace.get_if<StreamWait>(id)) {
      follows(wait->stream) = std::max(follows(wait->stream), event_follows[wait->event]);
    } else if (const auto* host_wait = trace.get_if<HostWait>(id)) {
      host_follows = std::max(host_follows, event_follows[host_wait->event]);
    } else if (trace.get_if<Compute>(id) != nullptr) {
      const EventId first = std::max(last_compute, follows(Stream::kCompute));
      for (EventId running = first; running < id; ++running) overlapped[running] = true;
      last_compute = id;
    }
  }
  return overlapped;
}

bool is_blocking(const Trace& trace, EventId exchange) {
  for (EventId id = exchange; id < trace.events.size(); ++id) {
    if (trace.get_if<Compute>(id) != nullptr) break;
    const auto* wait = trace.get_if<HostWait>(id);
    if (wait != nullptr && wait->event == exchange) return true;
  }
  return false;
}

}  // namespace

Counts count_step(const Trace& trace, std::size_t step) {
  const std::vector<bool> overlapped = find_overlapped(trace);
  Counts counts;
  for (EventId id = trace.step_starts.at(step); id < trace.step_starts.at(step + 1); ++id) {
    if (const auto* collective = trace.get_if<Collective>(id)) {
      if (collective->is_on_device()) {
        ++counts.data_collectives;
        counts.bytes_sent += collective->bytes_sent();
        if (overlapped[id]) counts.overlapped_bytes += collective->bytes_sent();
      } else {
        ++(is_blocking(trace, id) ? counts.blocking_exchanges : counts.other_exchanges);
      }
    } else if (const auto* wait = trace.get_if<HostWait>(id)) {
      if (trace.get_if<Mark>(wait->event) != nullptr) ++counts.device_waits;
    } else if (trace.get_if<Kernel>(id) != nullptr) {
      ++counts.launches;
    }
  }
  return counts;
}

}  // namespace shardwise::schedule
