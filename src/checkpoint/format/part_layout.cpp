#include "checkpoint/format/part_layout.h"

#include <algorithm>
#include <map>
#include <utility>

#include "checkpoint/format/safetensors.h"
#include "shardwise/error.h"
#include "util/digest.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

/// A piece this small stays in the cache between its copy and its checksum.
constexpr std::int64_t kPieceBytes = 512 << 10;

Entry entry_for(const Run& run, const Array& array) {
  const std::int64_t size = run.elements.size;
  std::string name = run.key + "@" + std::to_string(run.elements.begin);
  if (array.type->code.empty()) {
    return {std::move(name), &ElementType::of(DType::kByte), {size * array.type->bytes}};
  }
  return {std::move(name), array.type, size == array.size() ? array.shape : Shape{size}};
}

}  // namespace

PartLayout::PartLayout(std::string name, int rank, Arrays arrays, const std::vector<Run>& runs)
    : part_{.name = std::move(name), .rank = rank}, arrays_(std::move(arrays)) {
  require_fit(runs);
  if (runs.empty()) return;

  std::vector<Entry> entries;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const Run& run = runs[i];
    const Array& array = *find_array(arrays_, run.key).array;
    const std::int64_t bytes = entries.emplace_back(entry_for(run, array)).bytes();
    const std::int64_t width = array.type->bytes;
    for (std::int64_t from = 0; from < bytes; from += kPieceBytes) {
      const std::int64_t count = std::min(kPieceBytes, bytes - from);
      const Range elements{run.elements.begin + from / width, count / width};
      slots_.push_back({i, from, count, {digest(run.key), elements}});
    }
  }
  entries.push_back(
      {std::string(kIndexName), &ElementType::of(DType::kByte), {index_bytes(std::ssize(slots_))}});

  header_ = lay_out(entries);
  part_.header_checksum = digest(header_);
  part_.bytes = entries.back().offset + entries.back().bytes();
  for (Slot& slot : slots_) slot.record.offset = entries[slot.run].offset + slot.from;
  std::ranges::sort(slots_, {}, [](const Slot& slot) { return slot.record.offset; });
}

// No rank sees what the others write, so each checks that it holds what the manifest will say.
void PartLayout::require_fit(const std::vector<Run>& runs) const {
  const auto refuse = [&](const std::string& key) {
    throw Error(concat("rank ", part_.rank, " holds other elements of '", key,
                       "' than the layout gives it"));
  };
  std::map<const Array*, std::int64_t> held;
  for (const Run& run : runs) {
    const FoundArray found = find_array(arrays_, run.key);
    const auto is_mine = [&](std::int64_t element) {
      return element >= 0 && element < found.array->size() &&
             found.rank_with(element) == part_.rank;
    };
    const auto [begin, size] = run.elements;
    if (found.array == nullptr || !is_mine(begin) || !is_mine(begin + size - 1)) refuse(run.key);
    held[found.array] += size;
  }
  for (const auto& [key, array] : arrays_) {
    std::int64_t due = 0;
    for (int copy = 0; copy < array.copies; ++copy) {
      due += elements_on(array.stripes, {copy, array.copies}, part_.rank);
    }
    if (held[&array] != due) refuse(key);
  }
}

std::string PartLayout::index() { return make_index(mapped(slots_, &Slot::record), part_); }

Contents PartLayout::share() const {
  Contents share;
  if (!slots_.empty()) share.files = {part_};
  for (const auto& [key, array] : arrays_) {
    if (array.stripes.empty() || array.stripes.front().ranks->front() == part_.rank) {
      share.arrays.emplace(key, array);
    }
  }
  return share;
}

}  // namespace shardwise::checkpoint
