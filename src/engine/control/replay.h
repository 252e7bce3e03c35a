// [Note: replaying a pass]
//
// At stage 3 a pass needs a control exchange for each unit, and in most loops these come out alike
// at every step. So the ranks record the runs of exchanges in which all asked for the same unit.
// They all see the same exchanges, and so keep the same records. When an exchange begins a run that
// has been repeating, the rest of it is taken from the record, and no rank is asked.
//
// A rank that wants something else still serves the rest of the record, as it would serve other
// ranks: it discards the weights, and sends zeros for the gradients that it lacks. It asks at the
// next real exchange, which every pass ends with. That run must then repeat for longer.
//
// A gradient that comes after its zeros is added in a later round, and so in another order. So a
// backward pass has a digest of its graph in its messages, and only a record with the same digest
// is replayed. It can then leave the record only through code that it runs, such as a hook.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "engine/control/control_exchange.h"

namespace shardwise {

class Replay {
 public:
  /// Every real exchange must come through here. It may start a replay.
  void record(const ControlExchange& exchange);

  /// Returns whether a replay would start if all ranks sent `message` next.
  [[nodiscard]] bool would_start(const ControlMessage& message) const;

  /// Takes the next exchange of the replay, as one message that stands for all.
  std::optional<ControlMessage> next();

  /// Drops the rest of the pass. All ranks must do so at the same exchange.
  void abandon() {
    current_.clear();
    ahead_.clear();
  }

 private:
  /// This is all of a message that decides which collectives follow it.
  struct Entry {
    std::uint32_t engine = 0;
    Call call = Call::kForward;
    std::uint64_t graph = 0;
    std::size_t unit = kNoUnit;
    bool gathers = false;
    std::size_t prefetch = kNoUnit;
    std::size_t ready_buckets = 0;

    static Entry of(const ControlMessage& message);
    [[nodiscard]] auto pass() const { return std::tuple(engine, call, graph); }
    auto operator<=>(const Entry&) const = default;
  };

  struct Run {
    std::vector<Entry> entries;
    int repeats = 0;
    int repeats_needed = 2;

    [[nodiscard]] bool is_steady() const { return repeats >= repeats_needed; }
  };

  static std::optional<Entry> entry_of(const ControlExchange& exchange);
  void end_run(bool was_left);

  /// The key is a run's first entry.
  std::map<Entry, Run> runs_;
  std::vector<Entry> current_;
  std::deque<Entry> ahead_;
};

}  // namespace shardwise
