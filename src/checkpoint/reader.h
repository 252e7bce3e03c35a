#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/format/file.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/format/piece_index.h"
#include "engine/plan/splits.h"

namespace shardwise::checkpoint {

/// Reads a checkpoint's arrays by key and logical index, however they were cut. It hands out no
/// byte that it has not checked. Whatever is wrong is an InvalidInput that names the file.
class Reader {
 public:
  /// Gets consecutive bytes, and their offset from the first that was asked for.
  using Sink = std::function<void(std::int64_t offset, std::string_view bytes)>;

  /// Reads the manifest, and checks that every file is there and has its size.
  explicit Reader(const Path& folder);

  /// Takes a manifest that another rank has already read and checked.
  Reader(Path folder, std::string manifest_text);

  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  [[nodiscard]] const Path& folder() const { return folder_; }
  [[nodiscard]] const std::string& manifest_text() const { return text_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] Manifest& manifest_to_migrate() { return manifest_; }

  [[nodiscard]] bool has(std::string_view key) const;
  [[nodiscard]] const Array& array(std::string_view key) const;

  /// Checks all that read() would, unless that was done before.
  void verify(std::string_view key, Range elements, const SplitTensor* of_slice = nullptr);
  void verify(std::string_view key) { verify(key, {0, array(key).size()}); }
  void verify_all();

  /// Checks the headers of every `step`-th file from `first` on, so that ranks can share them out.
  void verify_headers(std::size_t first, std::size_t step);

  /// The checksums are equal for arrays that were written in full and have the same bytes.
  std::vector<std::uint64_t> checksums(std::string_view key);

  void read(std::string_view key, Range elements, const Sink& sink);

  /// Fills `to` with the bytes of the elements from `begin` on. Host memory needs no `backend`.
  /// With `of_slice`, elements count in this rank's slice of the array.
  void read(std::string_view key, std::int64_t begin, const TensorView& to,
            Backend* backend = nullptr, const SplitTensor* of_slice = nullptr);
  std::string read_all(std::string_view key);

 private:
  /// This is a piece and the offset at which it starts in its file.
  struct Place {
    Piece piece;
    std::int64_t offset = 0;

    [[nodiscard]] auto identity() const { return std::pair(piece.file, offset); }
  };

  /// Maps an array's key and an entry's first element to that entry's bytes in the file.
  using Header = std::map<std::pair<std::string, std::int64_t>, Range>;

  /// These two count elements in the order in which they are stored.
  void verify_stored(std::string_view key, Range elements);
  void read_stored(std::string_view key, Range elements, const Sink& sink);
  void read_joined(std::string_view key, Range elements, const Sink& sink);
  void read_slice(std::string_view key, const SplitTensor& tensor, Range elements,
                  const Sink& sink);
  const std::vector<Slice>& saved_slices(std::string_view key);
  void require_elements(std::string_view key, Range elements) const;

  void for_each_piece(std::string_view key, Range elements,
                      const std::function<void(const Place&)>& use);
  Place find_in_index(std::string_view key, std::int64_t element);
  /// Format version 1 has the pieces in the manifest, and their offsets in the headers.
  Place find_in_header(std::string_view key, std::int64_t element);
  std::string_view fetch(std::string_view key, const Place& place);

  [[nodiscard]] Path path_of(std::size_t file) const;
  [[noreturn]] void refuse_missing(std::size_t file, std::string_view key,
                                   std::int64_t element) const;
  const File& open(std::size_t file);
  /// Names the file in whatever `work` finds wrong with it.
  void examine(std::size_t file, const std::function<void(const File&, const Part&)>& work);
  const Header& header_of(std::size_t file);

  Path folder_;
  std::string text_;
  Manifest manifest_;
  std::map<int, std::size_t> file_of_rank_;
  std::map<std::size_t, File> open_;
  std::map<std::size_t, PieceIndex> indexes_;
  std::map<std::size_t, Header> headers_;
  std::set<std::pair<std::size_t, std::int64_t>> verified_;
  /// The next read often starts in the piece where the last one ended.
  std::optional<Place> buffered_;
  std::vector<char> buffer_;
  /// These are of the last split array that was read.
  Split split_;
  std::vector<Slice> slices_;
};

}  // namespace shardwise::checkpoint
