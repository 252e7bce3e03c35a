#include "checkpoint/format/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "checkpoint/format/bounds.h"
#include "checkpoint/format/json.h"
#include "layout/block.h"
#include "shardwise/error.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise::checkpoint {

static_assert(std::endian::native == std::endian::little, "tensors are written as they lie");

namespace {

constexpr std::string_view kMetadata = "__metadata__";

Entry parse_entry(const std::string& name, const Json& json, std::int64_t data_bytes) {
  Entry entry{name, &ElementType::with_code(json["dtype"].text()),
              json["shape"].integers(0, kMaxElements)};
  const std::vector<std::int64_t> ends =
      json["data_offsets"].integers(0, std::numeric_limits<std::int64_t>::max());
  if (ends.size() != 2 || ends[1] - ends[0] != entry.bytes()) {
    json.refuse("has offsets that do not fit its shape");
  }
  if (ends[1] > data_bytes) throw InvalidInput(concat("it is cut short, within '", name, "'"));
  entry.offset = ends[0];
  return entry;
}

}  // namespace

std::string lay_out(std::vector<Entry>& entries) {
  std::vector<Entry*> widest_first = mapped(entries, [](Entry& entry) { return &entry; });
  std::ranges::stable_sort(widest_first, std::greater(), [](Entry* e) { return e->type->bytes; });

  // Transformers looks for this mark.
  JsonMembers members = {{std::string(kMetadata), R"({"format":"pt"})"}};
  std::int64_t end = 0;
  for (Entry* entry : widest_first) {
    entry->offset = end;
    end += entry->bytes();
    members.emplace_back(entry->name,
                         json_object({{"dtype", json_text(entry->type->code)},
                                      {"shape", json_integers(entry->shape)},
                                      {"data_offsets", json_integers({entry->offset, end})}}));
  }

  std::string header = json_object(members);
  const std::int64_t size = round_up(std::ssize(header), kSizeFieldBytes);
  if (size > kMaxHeaderBytes) {
    throw InvalidInput(concat(entries.size(), " tensors or pieces of tensors are too many for one ",
                              "safetensors file; a larger bucket_size makes fewer pieces"));
  }
  header.resize(size, ' ');
  header.insert(0, reinterpret_cast<const char*>(&size), kSizeFieldBytes);
  for (Entry& entry : entries) entry.offset += std::ssize(header);
  return header;
}

std::int64_t header_end(std::string_view size_field, std::int64_t file_bytes) {
  std::int64_t size = -1;
  if (size_field.size() >= kSizeFieldBytes) std::memcpy(&size, size_field.data(), sizeof size);
  if (size < 0 || size > std::min(kMaxHeaderBytes, file_bytes - kSizeFieldBytes)) {
    throw InvalidInput("its header has an impossible size");
  }
  return kSizeFieldBytes + size;
}

std::string read_header(const File& file, std::int64_t file_bytes) {
  std::string start(std::min(kSizeFieldBytes, file_bytes), '\0');
  file.read(0, start);
  start.resize(header_end(start, file_bytes));
  file.read(0, start);
  return start;
}

std::vector<Entry> parse_header(std::string_view start, std::int64_t file_bytes) {
  const std::int64_t data = header_end(start, file_bytes);
  if (std::ssize(start) < data) throw InvalidInput("its header is cut short");

  std::vector<Entry> entries;
  const Json header = Json::parse(start.substr(kSizeFieldBytes, data - kSizeFieldBytes));
  header.for_each_member([&](const std::string& name, const Json& json) {
    if (name == kMetadata) return;
    entries.emplace_back(parse_entry(name, json, file_bytes - data)).offset += data;
  });

  std::ranges::sort(entries, {}, [](const Entry& e) { return std::pair(e.offset, e.bytes()); });
  std::int64_t end = data;
  for (const Entry& entry : entries) {
    if (entry.offset != end) {
      throw InvalidInput(concat("'", entry.name, "' does not start where the tensor before ends"));
    }
    end += entry.bytes();
  }
  if (end != file_bytes) throw InvalidInput("its tensors do not reach its end");
  return entries;
}

}  // namespace shardwise::checkpoint
