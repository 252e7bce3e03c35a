#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "comm/communicator.h"
#include "util/descriptor.h"

namespace shardwise {

/// Zeroed memory that all ranks of one host have mapped. It has no name in any file system, so
/// nothing is left when the last of them ends, however it ends.
class SharedSegment {
 public:
  /// Collective. Null on all ranks unless all have it. `why_not` then says why, or stays empty if
  /// the ranks are on several hosts.
  static std::unique_ptr<SharedSegment> open(Communicator& ranks, std::int64_t bytes,
                                             std::string& why_not);

  SharedSegment() = default;
  SharedSegment(const SharedSegment&) = delete;
  SharedSegment& operator=(const SharedSegment&) = delete;
  ~SharedSegment();

  [[nodiscard]] std::byte* data() const { return data_; }

  /// Whether another rank still has it open, which a rank that died does not.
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
