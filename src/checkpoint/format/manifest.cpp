#include "checkpoint/format/manifest.h"

#include <charconv>

#include "checkpoint/format/json.h"
#include "util/digest.h"
#include "util/lists.h"

namespace shardwise::checkpoint {
namespace {

using std::to_string;

/// Each file, tensor and array gets a line, so that grep and diff work on a manifest.
constexpr std::string_view kLines = ",\n ";
constexpr std::string_view kStatePrefix = "state/";

template <class Items, class ToText>
std::string list_of(const Items& items, const ToText& to_text, std::string_view separator = ",") {
  return json_list(mapped(items, to_text), separator);
}

template <class Map, class ToText>
std::string object_of(const Map& map, const ToText& to_text, std::string_view separator = ",") {
  JsonMembers members;
  for (const auto& [key, value] : map) members.emplace_back(key, to_text(value));
  return json_object(members, separator);
}

/// Numbers the different lists of ranks, so that each is written once.
class RankLists {
 public:
  std::int64_t number_of(const RankList& ranks) {
    const auto [entry, is_new] = numbers_.try_emplace(*ranks, std::ssize(texts_));
    if (is_new) texts_.push_back(json_integers({ranks->begin(), ranks->end()}));
    return entry->second;
  }

  [[nodiscard]] std::string text() const { return json_list(texts_); }

 private:
  std::map<std::vector<int>, std::int64_t> numbers_;
  std::vector<std::string> texts_;
};

std::string array_text(const Array& array, RankLists& lists) {
  const auto stripe_text = [&](const Stripe& s) {
    return json_integers({s.elements.size, lists.number_of(s.ranks), s.chunk, s.skip});
  };
  const auto axis_text = [](const SplitAxis& axis) {
    return json_integers({axis.dim, axis.size, axis.split_factor});
  };
  JsonMembers members = {{"dtype", json_text(array.type->name)},
                         {"shape", json_integers(array.shape)},
                         {"copies", to_string(array.copies)},
                         {"stripes", list_of(array.stripes, stripe_text)}};
  if (!array.split.empty()) members.emplace_back("split", list_of(array.split, axis_text));
  return json_object(members);
}

std::string part_text(const Part& part) {
  return json_object({{"name", json_text(part.name)},
                      {"bytes", to_string(part.bytes)},
                      {"header_checksum", json_bits(part.header_checksum)},
                      {"pieces", to_string(part.pieces)},
                      {"index_checksum", json_bits(part.index_checksum)}});
}

std::string tensor_text(const SavedTensor& tensor) {
  return json_object({
      {"name", json_text(tensor.name)},
      {"exported_as", list_of(tensor.exported_as, json_text)},
      {"group", to_string(tensor.group)},
      {"placed", tensor.placed ? "true" : "false"},
      {"updates", to_string(tensor.counts.updates)},
      {"steps", to_string(tensor.counts.steps)},
      {"syncs", to_string(tensor.counts.syncs)},
      {"state", object_of(tensor.state, [](int copies) { return to_string(copies); })},
  });
}

std::string guard_text(const OverflowGuard::State& guard) {
  return json_object({{"scale", json_number(guard.scale)},
                      {"credit", to_string(guard.credit)},
                      {"clean_in_a_row", to_string(guard.clean_in_a_row)},
                      {"skipped_in_a_row", to_string(guard.skipped_in_a_row)}});
}

JsonMembers members_of(const Contents& contents) {
  RankLists lists;
  const std::string arrays = object_of(
      contents.arrays, [&](const Array& array) { return array_text(array, lists); }, kLines);
  return {{"files", list_of(contents.files, part_text, kLines)},
          {"rank_lists", lists.text()},
          {"arrays", arrays}};
}

}  // namespace

std::string weight_key(std::string_view tensor) { return "weight/" + std::string(tensor); }

std::string state_key(std::string_view tensor, std::string_view array, int copy) {
  return std::string(kStatePrefix).append(array) + "/" + to_string(copy) + "/" +
         std::string(tensor);
}

FoundArray find_array(const Arrays& arrays, std::string_view key) {
  if (const auto found = arrays.find(key); found != arrays.end()) return {&found->second};
  if (!key.starts_with(kStatePrefix)) return {};
  const std::size_t before = key.find('/', kStatePrefix.size());
  const std::size_t after = key.find('/', before + 1);
  if (before == std::string_view::npos || after == std::string_view::npos) return {};
  int copy = 0;
  std::from_chars(key.data() + before + 1, key.data() + after, copy);
  const auto first =
      arrays.find(std::string(key.substr(0, before)).append("/0").append(key.substr(after)));
  if (first == arrays.end() || copy < 1 || copy >= first->second.copies) return {};
  return {&first->second, copy};
}

std::string attachment_key(std::string_view name) {
  return std::string(kAttachmentPrefix).append(name);
}

std::string manifest_text(const Manifest& manifest) {
  const auto group_text = [](const auto& group) { return object_of(group, json_number); };
  const auto numbers_text = [](const auto& values) { return list_of(values, json_number); };
  JsonMembers members = {
      {"written_by", json_text(manifest.written_by)},
      {"ranks", to_string(manifest.ranks)},
      {"stage", to_string(manifest.stage)},
      {"optimizer", json_text(manifest.optimizer)},
      {"groups", list_of(manifest.groups, group_text, kLines)},
      {"loss_scale", guard_text(manifest.guard)},
      {"scalars", object_of(manifest.scalars, numbers_text, kLines)},
      {"tensors", list_of(manifest.tensors, tensor_text, kLines)},
      {"left_out", list_of(manifest.left_out, json_text)},
  };
  for (auto& member : members_of(manifest.contents)) members.push_back(std::move(member));
  return sealed(json_object(members, ",\n").substr(1) + "\n");
}

std::string contents_text(const Contents& contents) { return json_object(members_of(contents)); }

std::string sealed(std::string_view body, int version) {
  std::string text = json_object({{"format", json_text(kFormatName)},
                                  {"version", to_string(version)},
                                  {"checksum", json_bits(digest(body))}});
  text.pop_back();
  return text.append(",\n").append(body);
}

}  // namespace shardwise::checkpoint
