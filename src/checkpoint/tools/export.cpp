#include "checkpoint/tools/export.h"

#include <algorithm>
#include <map>
#include <optional>

#include "checkpoint/format/safetensors.h"
#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

std::optional<DType> half_type(const Array& array) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    if (array.type == &ElementType::of(dtype)) return dtype;
  }
  return std::nullopt;
}

void read_widened(Reader& reader, const SavedTensor& tensor, DType dtype,
                  const Reader::Sink& sink) {
  constexpr std::int64_t kWindow = 1 << 22;
  const std::unique_ptr<Backend> backend = make_cpu_backend(1);
  const std::int64_t size = reader.array(weight_key(tensor.name)).size();
  for (std::int64_t at = 0; at < size; at += kWindow) {
    const std::int64_t count = std::min(kWindow, size - at);
    const Copy widening{backend->allocate(DType::kFloat32, count), backend->allocate(dtype, count)};
    reader.read(weight_key(tensor.name), at, widening.from);
    if (tensor.state.contains(kMasterName)) {
      reader.read(state_key(tensor.name, kMasterName, 0), at, widening.to);
      backend->refresh_masters({&widening, 1});
    } else {
      backend->copy({&widening, 1});
    }
    sink(at * item_size(DType::kFloat32),
         {static_cast<char*>(widening.to.data), count * sizeof(float)});
  }
}

using Names = std::optional<std::map<std::string, std::string>>;

void write_model(Reader& reader, const Path& path, bool widen, const Names& names) {
  std::vector<Entry> entries;
  std::map<std::string_view, const SavedTensor*> sources;
  for (const SavedTensor& tensor : reader.manifest().tensors) {
    const Array& weight = reader.array(weight_key(tensor.name));
    const ElementType* type =
        widen && half_type(weight) ? &ElementType::of(DType::kFloat32) : weight.type;
    for (const std::string& own_name : tensor.exported_as) {
      if (names && !names->contains(own_name)) continue;
      const std::string& name = names ? names->at(own_name) : own_name;
      if (type->code.empty()) {
        throw InvalidInput(concat("'", name, "' is ", type->name, ", which safetensors lacks"));
      }
      entries.push_back({name, type, weight.shape});
      sources[name] = &tensor;
    }
  }
  const std::string header = lay_out(entries);
  std::ranges::sort(entries, {}, &Entry::offset);

  File file = File::create(path);
  file.append(header);
  const auto append = [&](std::int64_t /*offset*/, std::string_view bytes) { file.append(bytes); };
  for (const Entry& entry : entries) {
    const SavedTensor& tensor = *sources.at(entry.name);
    const Array& weight = reader.array(weight_key(tensor.name));
    if (const std::optional<DType> half = half_type(weight); widen && half) {
      read_widened(reader, tensor, *half, append);
    } else {
      reader.read(weight_key(tensor.name), {0, weight.size()}, append);
    }
  }
  file.finish();
}

}  // namespace

void export_model(Reader& reader, const Path& file, bool widen, const Names& names) {
  const Path folder = file.has_parent_path() ? file.parent_path() : ".";
  const Path unfinished = file.string() + ".new";
  make_folders(folder);
  try {
    write_model(reader, unfinished, widen, names);
  } catch (const std::exception&) {
    remove_quietly(unfinished);
    throw;
  }
  replace_file(unfinished, file);
  File::open_folder(folder).sync();
}

}  // namespace shardwise::checkpoint
