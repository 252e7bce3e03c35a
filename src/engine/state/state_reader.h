#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

#include "engine/state/checkpointable.h"

namespace shardwise {

/// Gathers optimizer state. A rank may read alone, and the others serve it. See
/// [Note: control exchanges].
class StateReader {
 public:
  /// Returns all that this rank holds for the custom optimizer of this number, as bytes.
  using CustomState = std::function<std::string(std::size_t optimizer)>;

  explicit StateReader(Checkpointable& engine, Coordinator& coordinator);
  StateReader(const StateReader&) = delete;

  /// Returns a full array in fp32, in state memory. If each replica has its own, it is this one's.
  TensorView gather(std::size_t tensor, std::string_view array);

  void set_custom_state(CustomState source) { custom_state_ = std::move(source); }

  /// Returns what that source gives on the rank `owner` of the first shard group.
  std::string custom_state(std::size_t optimizer, int owner);

 private:
  void ask(const Read& read);
  bool is_same_on_all_ranks(bool wanted);
  void serve_array(const Read& read, bool wanted);

  Checkpointable& engine_;
  CustomState custom_state_;
  TensorView array_;
  std::string bytes_;
  std::string failure_;
  bool is_outdated_ = false;
};

}  // namespace shardwise
