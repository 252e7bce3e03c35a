// A manifest says what a checkpoint holds, and where. See docs/reference/checkpoint-format.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/element_type.h"
#include "checkpoint/format/stripes.h"
#include "engine/grads/overflow_guard.h"
#include "engine/state/optimizer_state.h"
#include "layout/split.h"
#include "shardwise/options.h"

namespace shardwise::checkpoint {

inline constexpr std::string_view kFormatName = "shardwise-checkpoint";
inline constexpr int kFormatVersion = 2;
inline constexpr std::string_view kManifestName = "manifest.json";

/// A piece is consecutive elements of an array that lie in one file, under one checksum.
struct Piece {
  std::size_t file = 0;
  Range elements;
  std::uint64_t checksum = 0;
};

struct Array {
  const ElementType* type = nullptr;
  Shape shape;
  Stripes stripes = {};
  /// State that differs by replica is listed once, under the key of copy 0.
  int copies = 1;
  /// Format version 1 has these in place of stripes, in order, and lists every copy.
  std::vector<Piece> pieces = {};
  /// With these, its slices are stored end to end, and stripes and pieces count in that order.
  std::vector<SplitAxis> split = {};

  [[nodiscard]] std::int64_t size() const { return element_count(shape); }
  [[nodiscard]] std::int64_t bytes() const { return size() * type->bytes; }
};

using Arrays = std::map<std::string, Array, std::less<>>;

struct FoundArray {
  /// This is null if there is no such array.
  const Array* array = nullptr;
  int copy = 0;

  [[nodiscard]] int rank_with(std::int64_t element) const {
    return checkpoint::rank_with(array->stripes, {copy, array->copies}, element);
  }
};

FoundArray find_array(const Arrays& arrays, std::string_view key);

/// A part is one rank's safetensors file.
struct Part {
  std::string name;
  int rank = 0;
  std::int64_t bytes = 0;
  std::uint64_t header_checksum = 0;
  /// These describe its index, which format version 1 lacks.
  std::int64_t pieces = 0;
  std::uint64_t index_checksum = 0;
};

/// This describes a whole checkpoint, or one rank's share of it.
struct Contents {
  std::vector<Part> files;
  Arrays arrays;
};

struct SavedTensor {
  std::string name;
  /// The plain model has several names for a tied weight, and none for one outside it.
  std::vector<std::string> exported_as;
  int group = Parameter::kNoGroup;
  /// It had a place in the layout: it was trainable, or had been.
  bool placed = false;
  StepCounts counts;
  /// Each array has one copy, or one per replica.
  std::map<std::string, int, std::less<>> state;
};

struct Manifest {
  int version = kFormatVersion;
  std::string written_by;
  int ranks = 1;
  int stage = 0;
  std::string optimizer;
  std::vector<Hyperparameters> groups;
  OverflowGuard::State guard;
  Scalars scalars;
  std::vector<SavedTensor> tensors;
  /// The model has these weights too, but they were never trained, and are not saved.
  std::set<std::string> left_out = {};
  Contents contents;
};

// These make the keys of Contents::arrays.
std::string weight_key(std::string_view tensor);
std::string state_key(std::string_view tensor, std::string_view array, int copy);
inline constexpr std::string_view kAttachmentPrefix = "attachment/";
std::string attachment_key(std::string_view name);

/// These write the present version.
std::string manifest_text(const Manifest& manifest);
std::string contents_text(const Contents& contents);

/// Puts the line with the version and the checksum before `body`, the rest of a JSON object.
std::string sealed(std::string_view body, int version = kFormatVersion);

/// Returns the version in the first line. Throws InvalidInput unless this release knows it, and the
/// text matches its checksum. The message continues a sentence that starts with the file's name.
int checked_version(std::string_view text);

/// Throws InvalidInput unless the manifest is intact, consistent and within the format's limits.
/// The message is as that of checked_version.
Manifest parse_manifest(std::string_view text);

/// Parses one rank's share, whose arrays may lie in other ranks' files.
Contents parse_contents(std::string_view text);

}  // namespace shardwise::checkpoint
