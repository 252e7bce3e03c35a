#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/format/manifest.h"
#include "checkpoint/format/piece_index.h"

namespace shardwise::checkpoint {

/// A run is consecutive elements of an array, which become one tensor of a part.
struct Run {
  std::string key;
  Range elements;
};

/// This has all of one rank's file but the values: its header, each piece's place, and its index.
class PartLayout {
 public:
  /// A slot has a piece, and the run and byte at which it starts.
  struct Slot {
    std::size_t run = 0;
    std::int64_t from = 0;
    std::int64_t bytes = 0;
    /// The writer fills in the checksum.
    PieceRecord record;
  };

  /// Runs keep their order, except that wider dtypes come first. Throws Error unless they are just
  /// what the stripes of `arrays` give to the part's rank.
  PartLayout(std::string name, int rank, Arrays arrays, const std::vector<Run>& runs);

  /// The header is empty if there is nothing to write, and then there is no file.
  [[nodiscard]] const std::string& header() const { return header_; }

  /// The slots are in the order of the file.
  std::vector<Slot>& slots() { return slots_; }

  [[nodiscard]] std::int64_t bytes() const { return part_.bytes; }

  /// Returns what follows the last piece.
  std::string index();

  /// Returns what this rank adds to the manifest, once the index is made: its file, and the arrays
  /// of which it is the first rank.
  [[nodiscard]] Contents share() const;

 private:
  void require_fit(const std::vector<Run>& runs) const;

  Part part_;
  Arrays arrays_;
  std::string header_;
  std::vector<Slot> slots_;
};

}  // namespace shardwise::checkpoint
