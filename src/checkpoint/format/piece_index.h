// A part ends with an index, which has the place and checksum of each of its pieces.
//
// Sorted records come first, in pages, and then a directory of the pages. So a reader finds a piece
// by reading the directory and one page. The manifest has the directory's checksum.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/file.h"
#include "checkpoint/format/manifest.h"

namespace shardwise::checkpoint {

/// The index has this name among the part's tensors.
inline constexpr std::string_view kIndexName = "index";

/// The file holds this struct byte for byte.
struct PieceRecord {
  /// This is the digest of the array's key.
  std::uint64_t array = 0;
  Range elements;
  /// The offset counts from the start of the file.
  std::int64_t offset = 0;
  std::uint64_t checksum = 0;
};

std::int64_t index_bytes(std::int64_t pieces);

/// Also sets the part's `pieces` and `index_checksum`.
std::string make_index(std::vector<PieceRecord> records, Part& part);

/// Reads an index on demand. What is wrong is an InvalidInput about "its index".
class PieceIndex {
 public:
  /// The directory holds this for each page: its first record, and its checksum.
  struct Page {
    std::uint64_t array = 0;
    std::int64_t begin = 0;
    std::uint64_t checksum = 0;
  };

  PieceIndex(const File& file, const Part& part);

  /// Returns the array's last piece that starts at or before `element`. Its numbers are unchecked.
  std::optional<PieceRecord> find(const File& file, std::uint64_t array, std::int64_t element);

  /// Checks every page.
  void verify(const File& file);

 private:
  void load_page(const File& file, std::size_t page);

  std::int64_t pieces_;
  std::int64_t start_;
  std::vector<Page> directory_;
  /// One page is kept, since the next piece that is asked for is usually on it.
  std::optional<std::size_t> page_;
  std::vector<PieceRecord> records_;
};

}  // namespace shardwise::checkpoint
