// A new checkpoint replaces the old one atomically.
//
// Each save has a generation, which is in the names of its parts, so it overwrites nothing. The
// manifest names the parts that count, and is replaced in one step once they are all on the disk.
// Where that takes a copy, the new manifest counts under its own name until the copy is whole.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/format/file.h"
#include "checkpoint/format/manifest.h"

namespace shardwise::checkpoint {

std::string part_name(std::int64_t generation, int rank);

struct PartName {
  std::int64_t generation = 0;
  int rank = 0;
};

/// Returns nothing unless part_name() could have made `name`.
std::optional<PartName> parse_part_name(std::string_view name);

/// Throws InvalidInput if the folder has none, or one beyond the limit.
std::string read_manifest_text(const Path& folder);

/// Keeps other jobs from saving to a folder. It is on a file, as NFS shares no locks on folders.
class FolderLock {
 public:
  /// Throws InvalidInput if another job has it.
  explicit FolderLock(const Path& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock() { remove_quietly(path_); }

 private:
  Path path_;
  File file_;
};

/// Rank 0 holds the folder through this for the time of a save.
class Replacement {
 public:
  /// Makes the folder, locks it, and clears away what interrupted saves have left.
  explicit Replacement(const Path& folder);

  [[nodiscard]] std::int64_t generation() const { return generation_; }

  /// Puts the new manifest beside the old one. Throws InvalidInput unless it would load, and its
  /// parts are here.
  void propose(const Manifest& manifest);
  void withdraw() const;

  /// Switches to the new checkpoint, and then deletes the old one.
  void commit() const;

 private:
  void remove_parts_except(const std::vector<Part>& kept) const;

  Path folder_;
  File handle_;
  FolderLock lock_;
  std::int64_t generation_ = 1;
  std::vector<Part> proposed_;
};

}  // namespace shardwise::checkpoint
