#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <vector>

#include "store/scratch_file.h"

namespace shardwise {

/// This hands out pages of a nameless file as memory, at addresses that never change.
///
/// The kernel ends a process that touches a page which it cannot read or has no room to write. So
/// space is claimed before it is handed out, and read() reports what a plain access would die of.
class MappedFile {
 public:
  using Pages = std::span<std::byte>;

  /// These pages start at this offset of the file.
  struct Place {
    Pages pages;
    std::int64_t offset = 0;
  };

  /// Throws InvalidInput, with the cause, if the folder cannot hold such a file.
  explicit MappedFile(const std::filesystem::path& folder);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  /// These throw InvalidInput if there is too little space. New pages hold zeros.
  void require_room(std::int64_t bytes) const;
  Pages take(std::int64_t bytes);

  /// Frees the pages' memory without writing them. Their disk space is kept for the next take().
  void give_back(Pages pages);

  /// These move pages between the disk and memory, and throw Error if the disk fails. evict() also
  /// drops what lies `around` the pages, which the kernel may have read ahead. Any thread may call
  /// the first two at any time, while all other methods need a lock.
  void read(Pages pages) const;
  void evict(const Place& place, const Place& around) const;
  void evict_all() const;

  /// Returns the part of `pages` that is in the same mapping as `inside`, and where that is.
  [[nodiscard]] Place place_of(Pages pages, const std::byte* inside) const;

  /// Puts zeros in memory at all addresses, so that no access can fault any more.
  void detach() const;

  /// Undoes that, with a file of zeros.
  void attach();

  /// Asks the kernel how much of the file is in memory.
  [[nodiscard]] std::int64_t resident_bytes() const;

 private:
  /// One mapping holds many tensors, since a process may have only so many mappings.
  struct Mapping {
    Place place;
    bool has_huge_pages = false;
    std::int64_t used = 0;
  };

  Pages take_spare(std::int64_t bytes);
  Pages take_fresh(std::int64_t bytes, bool huge);
  void claim(Pages pages);
  std::byte* map(std::byte* at, std::int64_t offset, std::size_t bytes, bool huge) const;

  ScratchFile file_;
  std::vector<Mapping> mappings_;
  /// These were given back, and are listed by size.
  std::multimap<std::size_t, Pages> spare_;
  bool punches_holes_ = true;
};

}  // namespace shardwise
