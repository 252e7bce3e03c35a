#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/format/file.h"
#include "checkpoint/format/part_layout.h"

namespace shardwise::checkpoint {

/// Says when values go to the file.
enum class Writing : std::uint8_t {
  /// They pass through one small buffer as they come.
  kAtOnce,
  /// They are copied to host memory, and only finish() touches the disk.
  kFromCopy,
};

/// Writes one rank's file from its start to its end. The header comes first, so all elements are
/// announced before any are written.
class PartWriter {
 public:
  /// `rank` counts over all pipeline stages, as those in stripes do.
  PartWriter(Backend& backend, int rank) : backend_(backend), rank_(rank) {}

  /// Every rank that its stripes name must describe it alike.
  void describe(const std::string& key, Array array) { arrays_[key] = std::move(array); }

  /// Adds elements of a described array from `begin` on. `values` may be a view of their bytes, and
  /// must last until release().
  void add(const std::string& key, std::int64_t begin, const TensorView& values);

  /// This is add() for values that are not in memory. `open` is called when it is their turn.
  void add(const std::string& key, Range elements, std::function<TensorView()> open);

  /// Describes and adds an array that this rank has in full.
  void add_full(const std::string& key, const ElementType& type, const Shape& shape,
                const TensorView& values);

  /// Reserves a place for elements that are only briefly in memory. All must have one width.
  void announce(const std::string& key, Range elements);

  /// Makes no file if there is nothing to write.
  void open(const Path& path, Writing writing);

  /// The announced elements must be written in the order in which they were announced.
  void write(const std::string& key, std::int64_t begin, const TensorView& values);

  /// Call this once all is written. From then on, neither the values nor the back end are used.
  void release();

  /// Returns this rank's share of the manifest, once the file is on the disk.
  Contents finish();

 private:
  /// Writes up to the first piece whose values are not available yet.
  void write_ready();
  void create_file();
  void append(PartLayout::Slot& slot, const TensorView& host);

  Backend& backend_;
  int rank_;
  Arrays arrays_;
  std::vector<Run> runs_;
  /// Each run has an entry, which is empty until its values are available.
  std::vector<std::function<TensorView()>> values_;
  std::optional<PartLayout> layout_;
  std::size_t next_slot_ = 0;
  Path path_;
  std::optional<File> file_;
  std::vector<char> buffer_;
  /// Each value has the offset here that it will have in the file.
  std::optional<TensorView> copy_;
};

}  // namespace shardwise::checkpoint
