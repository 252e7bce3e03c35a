#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "util/descriptor.h"

namespace shardwise {

/// Returns false for a folder whose files can be written only in order, and not read meanwhile.
bool takes_writes_at_offsets(const std::filesystem::path& folder);

/// This file has no name, so no other run can open it, and it is gone however the process ends.
/// Several threads may read and write at once.
class ScratchFile {
 public:
  /// Direct I/O needs offsets, lengths and addresses that are multiples of this.
  static constexpr std::int64_t kAlignment = 4096;

  /// Throws InvalidInput, with the cause, if the folder is missing or cannot be written
  /// at any offset. Later errors name its `contents`.
  explicit ScratchFile(std::filesystem::path folder,
                       std::string contents = "the optimizer's state");

  /// Returns how its bytes travel, such as "bypassing the page cache".
  [[nodiscard]] std::string describe() const;

  /// Makes it at least this long. Throws InvalidInput if there is too little space.
  void reserve(std::int64_t bytes);

  /// These throw the same. The first claims nothing, and the second space at any offset.
  void require_room(std::int64_t bytes) const;
  void claim(std::int64_t offset, std::int64_t bytes) const;

  // These throw Error, with the cause.
  void read(std::int64_t offset, std::span<std::byte> bytes) const;
  void write(std::int64_t offset, std::span<const std::byte> bytes) const;

  // These are for a caller that maps the file.
  [[nodiscard]] const Descriptor& descriptor() const { return descriptor_; }
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[noreturn]] void fail(std::string_view verb, std::string_view cause) const;

 private:
  [[noreturn]] void refuse(std::int64_t bytes, const std::string& cause) const;

  std::filesystem::path folder_;
  std::string contents_;
  Descriptor descriptor_;
  bool direct_ = false;
  std::int64_t reserved_ = 0;
};

}  // namespace shardwise
