#include "engine/control/replay.h"

#include <algorithm>
#include <utility>

namespace shardwise {
namespace {

// These bound the records of a model whose graph never repeats, and of a long generate().
constexpr std::size_t kMostRuns = 256;
constexpr std::size_t kLongestRun = 1 << 12;
constexpr int kMostRepeatsNeeded = 64;

}  // namespace

Replay::Entry Replay::Entry::of(const ControlMessage& m) {
  return {m.engine, m.call, m.settings, m.unit, m.wants_unit, m.prefetch, m.ready_buckets};
}

std::optional<Replay::Entry> Replay::entry_of(const ControlExchange& exchange) {
  Entry entry = Entry::of(exchange.turn());
  // A clamp and a tensor that is unfrozen bring collectives of their own.
  const auto asks_the_same = [&](const ControlMessage& m) {
    return m.is_at_unit() && m.in_pass && !m.clamps && !m.unfreezing && !m.has_own_collectives &&
           m.unit == entry.unit && Entry::of(m).pass() == entry.pass();
  };
  if (!exchange.all(asks_the_same)) return std::nullopt;
  entry.gathers = exchange.any(&ControlMessage::wants_unit);
  entry.ready_buckets = exchange.ready_buckets();
  return entry;
}

void Replay::record(const ControlExchange& exchange) {
  const std::optional<Entry> entry = entry_of(exchange);
  const bool was_left = exchange.any(&ControlMessage::left_replay);
  if (!current_.empty()) {
    const bool goes_on = entry && entry->pass() == current_.front().pass();
    if (was_left || !goes_on || current_.size() >= kLongestRun) end_run(was_left);
  }
  if (!entry) return;
  current_.push_back(*entry);
  const auto found = current_.size() == 1 ? runs_.find(*entry) : runs_.end();
  if (found == runs_.end() || !found->second.is_steady()) return;
  ahead_.assign(found->second.entries.begin() + 1, found->second.entries.end());
}

void Replay::end_run(bool was_left) {
  if (runs_.size() >= kMostRuns && !runs_.contains(current_.front())) runs_.clear();
  Run& run = runs_[current_.front()];
  run.repeats = run.entries == current_ ? run.repeats + 1 : 1;
  run.repeats = std::min(run.repeats, kMostRepeatsNeeded);
  run.entries = std::exchange(current_, {});
  if (!was_left) return;
  run.repeats = 0;
  run.repeats_needed = std::min(2 * run.repeats_needed, kMostRepeatsNeeded);
}

bool Replay::would_start(const ControlMessage& message) const {
  const auto found = runs_.find(Entry::of(message));
  return current_.empty() && !message.has_own_collectives && found != runs_.end() &&
         found->second.is_steady();
}

std::optional<ControlMessage> Replay::next() {
  if (ahead_.empty()) return std::nullopt;
  const Entry& entry = current_.emplace_back(ahead_.front());
  ahead_.pop_front();
  return ControlMessage{.call = entry.call,
                        .in_pass = true,
                        .wants_unit = entry.gathers,
                        .engine = entry.engine,
                        .unit = entry.unit,
                        .prefetch = entry.prefetch,
                        .ready_buckets = entry.ready_buckets};
}

}  // namespace shardwise
