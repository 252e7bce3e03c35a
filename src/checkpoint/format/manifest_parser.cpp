#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

#include "checkpoint/format/bounds.h"
#include "checkpoint/format/folder.h"
#include "checkpoint/format/json.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/format/piece_index.h"
#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

/// Only format version 1 lists pieces.
void check_pieces(const Contents& contents) {
  std::vector<std::int64_t> used(contents.files.size());
  for (const auto& [key, array] : contents.arrays) {
    std::int64_t end = 0;
    for (const Piece& piece : array.pieces) {
      if (piece.elements.begin != end) {
        throw InvalidInput(concat("'", key, "' has a gap or an overlap at element ", end));
      }
      end += piece.elements.size;
      used[piece.file] += piece.elements.size * array.type->bytes;
      if (const Part& part = contents.files[piece.file]; used[piece.file] > part.bytes) {
        throw InvalidInput(concat("'", key, "' does not fit into '", part.name, "'"));
      }
    }
    if (end != array.size()) throw InvalidInput(concat("'", key, "' ends at element ", end));
  }
}

/// Afterwards no array is larger than the files say that they are, which is quickly checked.
void check_room(const Contents& contents) {
  constexpr std::int64_t kMaxTotalBytes = std::int64_t{1} << 62;
  std::int64_t room = 0;
  for (const Part& part : contents.files) {
    room += part.bytes;
    if (room > kMaxTotalBytes) throw InvalidInput("its files are impossibly large");
  }
  for (const auto& [key, array] : contents.arrays) {
    if (array.bytes() > room / array.copies) {
      throw InvalidInput(concat("'", key, "' does not fit into the files"));
    }
    room -= array.bytes() * array.copies;
  }
}

OverflowGuard::State guard_from(const Json& json) {
  const auto count = [&](std::string_view key) { return json[key].integer(0, kMaxCount); };
  const double scale = json["scale"].number();
  if (!std::isfinite(scale) || scale <= 0) json["scale"].refuse("must be finite and above 0");
  return {scale, count("credit"), count("clean_in_a_row"), count("skipped_in_a_row")};
}

class Parser {
 public:
  Parser(std::string_view text, int version)
      : root_(Json::parse(text)), items_left_(kFreeItems + std::ssize(text) / kBytesPerItem) {
    manifest_.version = version;
  }

  Contents contents() && {
    read_contents();
    return std::move(manifest_.contents);
  }

  Manifest manifest() && {
    manifest_.written_by = root_["written_by"].text();
    manifest_.ranks = static_cast<int>(root_["ranks"].integer(1, kMaxRanks));
    manifest_.stage = static_cast<int>(root_["stage"].integer(0, 3));
    manifest_.optimizer = root_["optimizer"].text();
    read_settings();
    read_contents();
    if (manifest_.version == 1) check_pieces(manifest_.contents);
    check_room(manifest_.contents);
    root_["tensors"].for_each_item([&](const Json& item) { read_tensor(item); });
    if (root_.has("left_out")) {
      root_["left_out"].for_each_item([&](const Json& item) {
        count(item);
        if (names_.contains(item.text())) item.refuse("is saved, and yet left out");
        manifest_.left_out.insert(item.text());
      });
    }
    return std::move(manifest_);
  }

 private:
  /// Whatever can take far more memory than its text must be counted here.
  void count(const Json& item) {
    if (--items_left_ < 0) item.refuse("is one item too many for a manifest of this size");
  }

  void read_settings() {
    root_["groups"].for_each_item([&](const Json& group) {
      count(group);
      Hyperparameters& settings = manifest_.groups.emplace_back();
      group.for_each_member([&](const std::string& name, const Json& value) {
        count(value);
        settings[name] = value.number();
      });
    });
    manifest_.guard = guard_from(root_["loss_scale"]);
    root_["scalars"].for_each_member([&](const std::string& name, const Json& values) {
      count(values);
      std::vector<double>& numbers = manifest_.scalars[name];
      values.for_each_item([&](const Json& value) { numbers.push_back(value.number()); });
    });
  }

  void read_contents() {
    Contents& contents = manifest_.contents;
    std::set<int> ranks;
    root_["files"].for_each_item([&](const Json& file) {
      const Part& part = contents.files.emplace_back(part_from(file));
      if (!ranks.insert(part.rank).second) file.refuse("is listed twice");
    });
    if (manifest_.version > 1) {
      root_["rank_lists"].for_each_item([&](const Json& list) { read_rank_list(list); });
    }
    root_["arrays"].for_each_member([&](const std::string& key, const Json& array) {
      if (!contents.arrays.emplace(key, array_from(array)).second) array.refuse("is listed twice");
    });
  }

  [[nodiscard]] Part part_from(const Json& json) const {
    Part part{.name = json["name"].text(),
              .bytes = json["bytes"].integer(0, kMaxFileBytes),
              .header_checksum = json["header_checksum"].bits()};
    const std::optional<PartName> name = parse_part_name(part.name);
    if (!name) {
      json["name"].refuse("must be a file in the checkpoint's own folder, like " + part_name(1, 0));
    }
    part.rank = name->rank;
    if (manifest_.version == 1) return part;
    part.pieces = json["pieces"].integer(1, kMaxPiecesInPart);
    part.index_checksum = json["index_checksum"].bits();
    if (index_bytes(part.pieces) > part.bytes) json.refuse("is too small for its index");
    return part;
  }

  void read_rank_list(const Json& json) {
    count(json);
    std::vector<int> ranks;
    json.for_each_item([&](const Json& rank) {
      ranks.push_back(static_cast<int>(rank.integer(0, kMaxRanks - 1)));
    });
    if (ranks.empty()) json.refuse("must not be empty");
    rank_lists_.push_back(std::make_shared<const std::vector<int>>(std::move(ranks)));
  }

  Array array_from(const Json& json) {
    Array array{nullptr, json["shape"].integers(0, kMaxElements)};
    std::int64_t size = 0;
    try {
      array.type = &ElementType::named(json["dtype"].text());
      size = array.size();
    } catch (const InvalidInput& error) {
      json.refuse(concat("is impossible: ", error.what()));
    }
    if (manifest_.version == 1) {
      json["pieces"].for_each_item([&](const Json& piece) { add_piece(array, size, piece); });
      return array;
    }
    array.copies = static_cast<int>(json["copies"].integer(1, kMaxRanks));
    if (json.has("split")) array.split = split_from(json["split"], array.shape);
    std::int64_t end = 0;
    json["stripes"].for_each_item([&](const Json& item) {
      const Stripe& stripe = array.stripes.emplace_back(stripe_from(item, {end, size - end}));
      if (stripe.ranks->size() % array.copies != 0) item.refuse("lacks ranks for some copies");
      end += stripe.elements.size;
    });
    if (end != size) json.refuse(concat("ends at element ", end));
    return array;
  }

  std::vector<SplitAxis> split_from(const Json& json, const Shape& shape) {
    Split split{shape, {}};
    json.for_each_item([&](const Json& item) {
      count(item);
      const std::vector<Json> fields = item.items(3);
      if (fields.size() != 3) item.refuse("must be [dimension, size, split factor]");
      const auto field = [&](int i, int least) {
        return static_cast<int>(fields[i].integer(least, kMaxRanks));
      };
      split.axes.push_back({field(0, 0), field(1, 2), field(2, 1)});
    });
    try {
      split.check();
    } catch (const InvalidInput& error) {
      json.refuse(concat("is impossible: the array ", error.what()));
    }
    return split.axes;
  }

  /// `left` is what earlier stripes do not hold.
  Stripe stripe_from(const Json& json, Range left) {
    count(json);
    const std::vector<Json> fields = json.items(4);
    if (fields.size() != 4) json.refuse("must be [size, rank list, chunk, skip]");
    return {.elements = {left.begin, fields[0].integer(1, left.size)},
            .ranks = rank_lists_[fields[1].integer(0, std::ssize(rank_lists_) - 1)],
            .chunk = fields[2].integer(1, kMaxElements),
            .skip = fields[3].integer(0, kMaxElements)};
  }

  void add_piece(Array& array, std::int64_t size, const Json& json) const {
    const std::vector<Json> fields = json.items(4);
    if (fields.size() != 4) json.refuse("must be [file, begin, size, checksum]");
    const std::size_t file = fields[0].integer(0, std::ssize(manifest_.contents.files) - 1);
    const std::int64_t begin = fields[1].integer(0, size - 1);
    const std::int64_t most = std::min(size - begin, kMaxPieceBytes / array.type->bytes);
    array.pieces.push_back({file, {begin, fields[2].integer(1, most)}, fields[3].bits()});
  }

  void read_tensor(const Json& json) {
    const auto counter = [&](std::string_view key) { return json[key].integer(0, kMaxCount); };
    SavedTensor& tensor = manifest_.tensors.emplace_back(SavedTensor{
        .name = json["name"].text(),
        .exported_as = {},
        .group = static_cast<int>(
            json["group"].integer(Parameter::kNoGroup, std::ssize(manifest_.groups) - 1)),
        .placed = json["placed"].flag(),
        .counts = {counter("updates"), counter("steps"), counter("syncs")},
        .state = {},
    });
    if (tensor.placed && tensor.group == Parameter::kNoGroup) json.refuse("is placed in no group");
    if (!names_.insert(tensor.name).second) json.refuse("repeats the name '" + tensor.name + "'");
    json["exported_as"].for_each_item([&](const Json& item) {
      count(item);
      const std::string& name = tensor.exported_as.emplace_back(item.text());
      if (!exported_.insert(name).second) json.refuse("repeats the name '" + name + "'");
    });
    read_state(json, tensor);
  }

  void read_state(const Json& json, SavedTensor& tensor) const {
    const auto array_at = [&](const std::string& key) -> const Array& {
      const Array* found = find_array(manifest_.contents.arrays, key).array;
      if (found == nullptr) json.refuse("lacks the array '" + key + "'");
      return *found;
    };
    const Shape& shape = array_at(weight_key(tensor.name)).shape;
    json["state"].for_each_member([&](const std::string& name, const Json& copies) {
      if (!tensor.placed) json.refuse("has state, but is not placed");
      const int saved = static_cast<int>(copies.integer(1, manifest_.ranks));
      if (!tensor.state.emplace(name, saved).second) copies.refuse("is listed twice");
      for (int copy = 0; copy < saved;) {
        const Array& array = array_at(state_key(tensor.name, name, copy));
        if (array.type != &ElementType::of(DType::kFloat32) || array.shape != shape) {
          copies.refuse("must be float32, in its weight's shape");
        }
        if (array.copies > 1 && array.copies != saved) copies.refuse("differs from its array's");
        copy += array.copies;
      }
    });
  }

  Json root_;
  std::int64_t items_left_;
  Manifest manifest_;
  std::vector<RankList> rank_lists_;
  std::set<std::string> names_;
  std::set<std::string> exported_;
};

}  // namespace

// This needs no parser, so that a later format is recognised whatever else it changes.
int checked_version(std::string_view text) {
  const std::string start = concat(R"({"format":")", kFormatName, R"(","version":)");
  if (!text.starts_with(start)) {
    throw InvalidInput("is not the manifest of a shardwise checkpoint, or was reformatted");
  }
  std::int64_t version = 0;
  std::from_chars(text.data() + start.size(), text.data() + text.size(), version);
  if (version > kFormatVersion) {
    throw InvalidInput(concat("is in format version ", version, ", but this release reads up to ",
                              kFormatVersion, "; upgrade shardwise"));
  }
  if (version < 1 || text != sealed(text.substr(text.find('\n') + 1), static_cast<int>(version))) {
    throw InvalidInput(text.ends_with("\r\n")
                           ? "had its line ends converted, which breaks its checksum"
                           : "is damaged or was edited: it does not match its checksum");
  }
  return static_cast<int>(version);
}

Manifest parse_manifest(std::string_view text) {
  if (std::ssize(text) > kMaxManifestBytes) {
    throw InvalidInput("is larger than the limit of " + bytes_text(kMaxManifestBytes));
  }
  const int version = checked_version(text);
  try {
    return Parser(text, version).manifest();
  } catch (const InvalidInput& error) {
    throw InvalidInput(concat("is malformed: ", error.what()));
  }
}

Contents parse_contents(std::string_view text) { return Parser(text, kFormatVersion).contents(); }

}  // namespace shardwise::checkpoint
