#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

#include "util/descriptor.h"

namespace shardwise::checkpoint {

using Path = std::filesystem::path;

/// This is an open file or folder. Every failure is an InvalidInput with the path and the cause.
class File {
 public:
  /// Refuses anything but a regular file: a pipe or a device could keep a reader waiting for good.
  static File open(const Path& path);
  /// Replaces whatever has that name. The file is then written from its start to its end, which is
  /// all that a mounted object store takes.
  static File create(const Path& path);
  static File open_folder(const Path& path);
  /// Makes the file if need be, and leaves it as it is.
  static File open_for_locking(const Path& path);

  [[nodiscard]] std::int64_t size() const;
  void read(std::int64_t offset, std::span<char> bytes) const;

  /// Claims the space, where the file system can, so that a full disk shows at once.
  void reserve(std::int64_t bytes) const;
  /// This also starts the write to disk, so that sync() has little left to wait for.
  void append(std::string_view bytes);
  void sync() const;
  /// Syncs and closes.
  void finish();

  /// Returns false if another holder has the lock, which lasts until the file is closed, or has
  /// just deleted the file.
  [[nodiscard]] bool try_lock() const;

 private:
  File(const Path& path, int flags, std::string_view verb);

  Path path_;
  Descriptor descriptor_;
  std::int64_t end_ = 0;
};

/// Renames atomically, so `to` is either what it was or all of `from`. Sync the folder afterwards.
/// A file system that cannot rename gets a copy, and `from` stays until that is whole. After any
/// other failure, `from` is gone.
void replace_file(const Path& from, const Path& to);

/// This ignores errors, because tidying up must not hide the error that led to it.
void remove_quietly(const Path& path);

/// Makes the folder and those above it, so that they survive a power cut.
void make_folders(const Path& folder);

}  // namespace shardwise::checkpoint
