#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "comm/communicator.h"
#include "util/descriptor.h"

namespace shardwise {

/// All ranks of one node map this zeroed memory. It has no name in any file system, so nothing is
/// left when the last of them ends, however it ends.
class SharedSegment {
 public:
  /// Collective. Returns null on all ranks unless all have it. `why_not` then has the reason, or
  /// stays empty if the ranks are on several nodes.
  static std::unique_ptr<SharedSegment> open(Communicator& ranks, std::int64_t bytes,
                                             std::string& why_not);

  SharedSegment() = default;
  SharedSegment(const SharedSegment&) = delete;
  SharedSegment& operator=(const SharedSegment&) = delete;
  ~SharedSegment();

  [[nodiscard]] std::byte* data() const { return data_; }

  /// Returns whether another rank still has it open, which a rank that died does not.
  [[nodiscard]] bool is_held_by(int rank) const;

 private:
  struct Address;

  // Each returns what went wrong, or nothing.
  std::string create(Address& address);
  std::string find(const Address& address);
  std::string map(int rank);

  Descriptor file_;
  std::int64_t bytes_ = 0;
  std::byte* data_ = nullptr;
};

}  // namespace shardwise
