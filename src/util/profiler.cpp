#include "util/profiler.h"

#include <utility>

namespace shardwise {
namespace {

Profiler& profiler() {
  // It is never destroyed, since it may hold objects of an interpreter that is gone by then.
  static auto* const open_range = new Profiler;
  return *open_range;
}

}  // namespace

void set_profiler(Profiler open_range) { profiler() = std::move(open_range); }

ProfilerRange::ProfilerRange(std::string_view name, std::string_view unit)
    : range_(profiler() ? profiler()(name, unit) : nullptr) {}

}  // namespace shardwise
