#pragma once

#include <functional>
#include <memory>
#include <string_view>

namespace shardwise {

/// Opens a range, which ends when the result is destroyed. The `unit` may be empty.
using Profiler = std::function<std::shared_ptr<void>(std::string_view name, std::string_view unit)>;

/// Call this before any engine exists.
void set_profiler(Profiler open_range);

/// Shows in the frontend's profiler for as long as it lives.
class ProfilerRange {
 public:
  explicit ProfilerRange(std::string_view name, std::string_view unit = {});

 private:
  std::shared_ptr<void> range_;
};

}  // namespace shardwise
