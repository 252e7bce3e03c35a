#include "checkpoint/format/folder.h"

#include <algorithm>
#include <charconv>
#include <set>
#include <utility>

#include "checkpoint/format/bounds.h"
#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

constexpr std::string_view kProposalName = "manifest.json.new";
constexpr std::string_view kLockName = "save.lock";
constexpr std::string_view kBeforeGeneration = "save";
constexpr std::string_view kBeforeRank = "-rank";

File open_or_make(const Path& folder) {
  if (folder.empty()) throw InvalidInput("the checkpoint's path is empty");
  make_folders(folder);
  return File::open_folder(folder);
}

/// Files by any other name are someone else's.
std::vector<std::string> parts_in(const Path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    std::string name = entry.path().filename().string();
    if (parse_part_name(name)) names.push_back(std::move(name));
  }
  return names;
}

bool is_missing(const Path& path) {
  std::error_code error;
  return !std::filesystem::exists(path, error) && !error;
}

std::string read_text(const Path& path) {
  const File file = File::open(path);
  const std::int64_t size = file.size();
  if (size > kMaxManifestBytes) {
    throw InvalidInput(
        concat(in_quotes(path), " is larger than the limit of ", bytes_text(kMaxManifestBytes)));
  }
  std::string text(size, '\0');
  file.read(0, text);
  return text;
}

/// Returns the new manifest of a save that stopped after writing it and removing the old one.
std::optional<std::string> uncommitted_manifest(const Path& folder) {
  if (is_missing(folder / kProposalName)) return std::nullopt;
  try {
    std::string text = read_text(folder / kProposalName);
    checked_version(text);
    const Path path = folder / kManifestName;
    if (is_missing(path) || text.starts_with(read_text(path))) return text;
    return std::nullopt;
  } catch (const InvalidInput&) {
    return std::nullopt;
  }
}

/// Returns nothing if the manifest cannot be read, as when a later release wrote it.
std::optional<std::vector<Part>> parts_in_use(const Path& folder) {
  if (!std::filesystem::exists(folder / kManifestName)) return std::vector<Part>();
  try {
    return parse_manifest(read_manifest_text(folder)).contents.files;
  } catch (const InvalidInput&) {
    return std::nullopt;
  }
}

}  // namespace

std::string part_name(std::int64_t generation, int rank) {
  return std::string(kBeforeGeneration) + std::to_string(generation) + std::string(kBeforeRank) +
         std::to_string(rank) + ".safetensors";
}

std::optional<PartName> parse_part_name(std::string_view name) {
  const auto number_after = [&](std::string_view mark) {
    std::int64_t number = -1;
    if (const std::size_t at = name.find(mark); at != std::string_view::npos) {
      std::from_chars(name.data() + at + mark.size(), name.data() + name.size(), number);
    }
    return number;
  };
  const std::int64_t generation = number_after(kBeforeGeneration);
  const std::int64_t rank = number_after(kBeforeRank);
  if (generation < 0 || generation > kMaxCount || rank < 0 || rank >= kMaxRanks) return {};
  if (name != part_name(generation, static_cast<int>(rank))) return {};
  return PartName{generation, static_cast<int>(rank)};
}

std::string read_manifest_text(const Path& folder) {
  if (auto text = uncommitted_manifest(folder)) return *std::move(text);
  const Path path = folder / kManifestName;
  if (is_missing(path)) {
    throw InvalidInput(concat("there is no checkpoint at ", in_quotes(folder), ": ",
                              in_quotes(path), " does not exist"));
  }
  return read_text(path);
}

FolderLock::FolderLock(const Path& folder)
    : path_(folder / kLockName), file_(File::open_for_locking(path_)) {
  if (!file_.try_lock()) throw InvalidInput("another job is saving to " + in_quotes(folder));
  // An object store shows a folder to other nodes only once a file in it has been sent.
  file_.sync();
}

Replacement::Replacement(const Path& folder)
    : folder_(folder), handle_(open_or_make(folder)), lock_(folder) {
  if (uncommitted_manifest(folder)) replace_file(folder / kProposalName, folder / kManifestName);

  std::vector<std::string> taken = parts_in(folder);
  if (const auto in_use = parts_in_use(folder)) {
    // The last save may have been killed between its rename and its sync.
    handle_.sync();
    remove_parts_except(*in_use);
    for (const Part& part : *in_use) taken.push_back(part.name);
  } else if (taken.empty()) {
    throw InvalidInput(concat(in_quotes(folder / kManifestName), " belongs to no checkpoint, and ",
                              "would be overwritten; save to a folder of its own"));
  }
  for (const std::string& name : taken) {
    generation_ = std::max(generation_, parse_part_name(name).value().generation + 1);
  }
}

void Replacement::propose(const Manifest& manifest) {
  const std::string text = manifest_text(manifest);
  try {
    proposed_ = parse_manifest(text).contents.files;
  } catch (const InvalidInput& error) {
    throw InvalidInput(concat("the checkpoint would not load, as its manifest ", error.what()));
  }
  for (const Part& part : proposed_) {
    std::error_code missing;
    if (std::cmp_equal(std::filesystem::file_size(folder_ / part.name, missing), part.bytes)) {
      continue;
    }
    throw InvalidInput(concat("another rank wrote '", part.name, "', but it is not in ",
                              in_quotes(folder_), "; all ranks must save to one shared folder"));
  }
  File file = File::create(folder_ / kProposalName);
  file.append(text);
  file.finish();
}

void Replacement::withdraw() const { remove_quietly(folder_ / kProposalName); }

void Replacement::commit() const {
  replace_file(folder_ / kProposalName, folder_ / kManifestName);
  // Until this is done, a power cut could bring back the old manifest, which needs its parts.
  handle_.sync();
  remove_parts_except(proposed_);
}

void Replacement::remove_parts_except(const std::vector<Part>& kept) const {
  std::set<std::string_view> names;
  for (const Part& part : kept) names.insert(part.name);
  for (const std::string& name : parts_in(folder_)) {
    if (!names.contains(name)) remove_quietly(folder_ / name);
  }
}

}  // namespace shardwise::checkpoint
