// Every transport must pass this suite. It is in the library because torch.distributed exists only
// inside a Python process, where GoogleTest does not run.
#pragma once

#include <span>
#include <string_view>

#include "comm/communicator.h"

namespace shardwise {

struct ConformanceCheck {
  std::string_view name;
  /// Collective. Throws Error where the transport gives a wrong result.
  void (*run)(Communicator& ranks);
};

std::span<const ConformanceCheck> conformance_checks();

}  // namespace shardwise
