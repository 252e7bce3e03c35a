// Whatever a checkpoint's manifest or header holds, reading it ends in a result or an InvalidInput.
// What is accepted must also keep the promises on which the rest of the code relies.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string_view>

#include "checkpoint/format/safetensors.h"
#include "checkpoint/reader.h"
#include "checkpoint/tools/inspect.h"
#include "shardwise/error.h"

namespace shardwise::checkpoint {
namespace {

/// Mutated manifests are read against these real files. run.sh starts in the repository's root.
constexpr std::string_view kVersion1 = "tests/data/checkpoint-v1/adamw";
constexpr std::string_view kVersion2 = "tests/data/checkpoint-v2/onebitlamb";

void require(bool holds) {
  if (!holds) std::abort();
}

template <class Work>
bool accepted(const Work& work) {
  try {
    work();
  } catch (const InvalidInput&) {
    return false;
  }
  return true;
}

void read_header(std::string_view file) {
  std::vector<Entry> entries;
  if (!accepted([&] { entries = parse_header(file, std::ssize(file)); })) return;
  for (const Entry& entry : entries) {
    require(entry.offset >= kSizeFieldBytes && entry.offset + entry.bytes() <= std::ssize(file));
  }
}

/// With a size field that fits, which mutation alone seldom keeps up.
std::string as_safetensors(std::string_view input) {
  const std::int64_t size = std::min(input.find('\0'), input.size());
  return std::string(reinterpret_cast<const char*>(&size), sizeof size).append(input);
}

void read_manifest(std::string_view folder, const std::string& text) {
  std::optional<Reader> reader;
  if (!accepted([&] { reader.emplace(folder, text); })) return;
  if (reader->manifest().version == kFormatVersion) {
    const std::string rewritten = manifest_text(reader->manifest());
    require(manifest_text(parse_manifest(rewritten)) == rewritten);
  }
  require(!summary(*reader).empty() && !tensor_list(*reader).empty());

  for (const auto& item : reader->manifest().contents.arrays) {
    const Array& array = item.second;
    const Range latter_half{array.size() / 2, array.size() - array.size() / 2};
    std::int64_t end = 0;
    const auto follow = [&](std::int64_t offset, std::string_view bytes) {
      require(offset == end);
      end += std::ssize(bytes);
    };
    if (accepted([&] { reader->read(item.first, latter_half, follow); })) {
      require(end == latter_half.size * array.type->bytes);
    }
  }
}

}  // namespace
}  // namespace shardwise::checkpoint

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace shardwise::checkpoint;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  read_header(input);
  read_header(as_safetensors(input));
  read_manifest(kVersion2, std::string(input));
  // No mutation would get past the checksum.
  read_manifest(kVersion1, sealed(input, 1));
  read_manifest(kVersion2, sealed(input, 2));
  return 0;
}
