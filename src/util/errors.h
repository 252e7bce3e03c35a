// A rank may not throw where others would wait for it, so errors are often kept as texts.
#pragma once

#include <string>

#include "shardwise/error.h"

namespace shardwise {

/// Returns the message of the `Caught` that `work` throws, or an empty text. Where `work` does not
/// communicate, the ranks stay in step however it fails, so they can tell each other.
template <class Caught = InvalidInput, class Work>
std::string error_from(const Work& work) {
  try {
    work();
  } catch (const Caught& error) {
    return error.what();
  }
  return "";
}

inline void throw_if_any(const std::string& failure) {
  if (!failure.empty()) throw Error(failure);
}

}  // namespace shardwise
