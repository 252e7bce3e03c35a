#include "checkpoint/tools/inspect.h"

#include <algorithm>
#include <map>

#include "util/lists.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

using Row = std::vector<std::string>;

std::string in_columns(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      text.append(row[i]).append(widths[i] - row[i].size() + 2, ' ');
    }
    text.erase(text.find_last_not_of(' ') + 1) += '\n';
  }
  // Names come from a file, and must not get to steer a terminal.
  const auto is_control = [](unsigned char c) { return c != '\n' && (c < ' ' || c == 0x7f); };
  std::ranges::replace_if(text, is_control, '?');
  return text;
}

std::string settings_text(const Hyperparameters& group) {
  std::vector<std::string> settings;
  for (const auto& [name, value] : group) settings.push_back(name + "=" + exact_text(value));
  return join(settings, " ");
}

/// This counts the arrays of one kind.
struct Tally {
  std::int64_t arrays = 0;
  std::int64_t elements = 0;
  std::int64_t bytes = 0;

  void add(const Array& array) {
    ++arrays;
    elements += array.size();
    bytes += array.bytes();
  }

  [[nodiscard]] std::string text() const {
    return concat(bytes_text(bytes), ": ", counted(elements, "element"), " in ",
                  counted(arrays, "tensor"));
  }
};

void add_sizes(const Reader& reader, std::vector<Row>& rows) {
  std::map<std::string, Tally> weights;
  std::map<std::string, Tally> state;
  for (const SavedTensor& tensor : reader.manifest().tensors) {
    const Array& weight = reader.array(weight_key(tensor.name));
    weights[std::string(weight.type->name)].add(weight);
    for (const auto& [array, copies] : tensor.state) {
      for (int copy = 0; copy < copies; ++copy) {
        state[array].add(reader.array(state_key(tensor.name, array, copy)));
      }
    }
  }
  for (const auto& [dtype, tally] : weights) rows.push_back({"model, " + dtype, tally.text()});
  for (const auto& [array, tally] : state) rows.push_back({"state, " + array, tally.text()});

  // Attachments are added up by the prefix of their names, such as "extra".
  std::map<std::string, std::int64_t> attached;
  for (const auto& [key, array] : reader.manifest().contents.arrays) {
    if (!key.starts_with(kAttachmentPrefix)) continue;
    const std::string name = key.substr(kAttachmentPrefix.size());
    attached[name.substr(0, name.find_first_of("/."))] += array.bytes();
  }
  for (const auto& [name, bytes] : attached) {
    rows.push_back({"attached, " + name, bytes_text(bytes)});
  }
}

}  // namespace

std::string summary(const Reader& reader) {
  const Manifest& manifest = reader.manifest();
  std::vector<Row> rows = {
      {"checkpoint", path_text(reader.folder())},
      {"format", concat("version ", manifest.version, ", written by ", manifest.written_by)},
      {"saved on", concat(counted(manifest.ranks, "rank"), " at stage ", manifest.stage)},
      {"optimizer", manifest.optimizer},
  };
  std::int64_t steps = 0;
  for (const SavedTensor& tensor : manifest.tensors) {
    steps = std::max({steps, tensor.counts.steps, tensor.counts.updates});
  }
  // A custom optimizer counts its own steps.
  if (steps > 0) rows.push_back({"steps", std::to_string(steps)});
  for (std::size_t group = 0; group < manifest.groups.size(); ++group) {
    rows.push_back({concat("group ", group), settings_text(manifest.groups[group])});
  }
  if (manifest.guard.scale != 1) rows.push_back({"loss scale", exact_text(manifest.guard.scale)});
  add_sizes(reader, rows);

  const std::int64_t bytes =
      std::ssize(reader.manifest_text()) + sum_over(manifest.contents.files, &Part::bytes);
  rows.push_back({"on disk", concat(bytes_text(bytes), " in ",
                                    counted(std::ssize(manifest.contents.files) + 1, "file"))});
  return in_columns(rows);
}

std::string tensor_list(const Reader& reader) {
  std::vector<Row> rows = {{"name", "dtype", "shape", "size", "group", "state", "also named"}};
  for (const SavedTensor& tensor : reader.manifest().tensors) {
    const Array& weight = reader.array(weight_key(tensor.name));
    std::vector<std::string> arrays;
    for (const auto& [array, copies] : tensor.state) {
      arrays.push_back(copies == 1 ? array : concat(array, " (", copies, " copies)"));
    }
    std::string group = "-";
    if (tensor.group != Parameter::kNoGroup) {
      group = concat(tensor.group, tensor.placed ? "" : ", frozen");
    }
    std::vector<std::string> aliases = tensor.exported_as;
    std::erase(aliases, tensor.name);
    rows.push_back({tensor.name, std::string(weight.type->name), shape_text(weight.shape),
                    bytes_text(weight.bytes()), group, arrays.empty() ? "-" : join(arrays),
                    join(aliases)});
  }
  return in_columns(rows);
}

}  // namespace shardwise::checkpoint
