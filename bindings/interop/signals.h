#pragma once

#include <nanobind/nanobind.h>

namespace shardwise::bindings {

/// While one lives, Python runs no signal handler. Those that are due run after the last has ended.
/// It needs the GIL. Outside the main thread, where Python runs none anyway, it does nothing.
class DeferredSignals {
 public:
  DeferredSignals();
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals();
};

/// A long wait calls this. It runs the due handlers, deferred or not, and throws what they raise.
void run_signal_handlers();

void bind_signals(nanobind::module_& module);

}  // namespace shardwise::bindings
