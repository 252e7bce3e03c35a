#include "checkpoint/format/piece_index.h"

#include <algorithm>
#include <span>
#include <utility>

#include "shardwise/error.h"
#include "util/digest.h"

namespace shardwise::checkpoint {
namespace {

using Page = PieceIndex::Page;

constexpr std::int64_t kPerPage = 128;
constexpr std::int64_t kRecordBytes = 40;
constexpr std::int64_t kPageEntryBytes = 24;
static_assert(sizeof(PieceRecord) == kRecordBytes && sizeof(Page) == kPageEntryBytes);

std::int64_t pages_for(std::int64_t pieces) { return (pieces + kPerPage - 1) / kPerPage; }

auto place_of(const PieceRecord& record) { return std::pair(record.array, record.elements.begin); }

template <class Item>
std::vector<Item> read_checked(const File& file, std::int64_t offset, std::int64_t count,
                               std::uint64_t checksum) {
  std::vector<Item> items(count);
  file.read(offset, std::span(reinterpret_cast<char*>(items.data()), count * sizeof(Item)));
  if (digest(letters_of(items)) != checksum) {
    throw InvalidInput("its index does not match its checksum");
  }
  return items;
}

}  // namespace

std::int64_t index_bytes(std::int64_t pieces) {
  return pieces * kRecordBytes + pages_for(pieces) * kPageEntryBytes;
}

std::string make_index(std::vector<PieceRecord> records, Part& part) {
  std::ranges::sort(records, {}, place_of);
  std::vector<Page> directory;
  for (std::span<const PieceRecord> left = records; !left.empty();) {
    const auto page = left.first(std::min(kPerPage, std::ssize(left)));
    directory.push_back({page[0].array, page[0].elements.begin, digest(letters_of(page))});
    left = left.subspan(page.size());
  }
  part.pieces = std::ssize(records);
  part.index_checksum = digest(letters_of(directory));
  return std::string(letters_of(records)).append(letters_of(directory));
}

PieceIndex::PieceIndex(const File& file, const Part& part)
    : pieces_(part.pieces),
      start_(part.bytes - index_bytes(pieces_)),
      directory_(read_checked<Page>(file, start_ + pieces_ * kRecordBytes, pages_for(pieces_),
                                    part.index_checksum)) {}

void PieceIndex::load_page(const File& file, std::size_t page) {
  if (page_ == page) return;
  const std::int64_t first = static_cast<std::int64_t>(page) * kPerPage;
  records_ =
      read_checked<PieceRecord>(file, start_ + first * kRecordBytes,
                                std::min(kPerPage, pieces_ - first), directory_[page].checksum);
  page_ = page;
}

std::optional<PieceRecord> PieceIndex::find(const File& file, std::uint64_t array,
                                            std::int64_t element) {
  const std::pair wanted(array, element);
  const auto later_page = std::ranges::upper_bound(
      directory_, wanted, {}, [](const Page& page) { return std::pair(page.array, page.begin); });
  if (later_page == directory_.begin()) return std::nullopt;
  load_page(file, later_page - directory_.begin() - 1);
  const auto later = std::ranges::upper_bound(records_, wanted, {}, place_of);
  if (later == records_.begin() || later[-1].array != array) return std::nullopt;
  return later[-1];
}

void PieceIndex::verify(const File& file) {
  for (std::size_t page = 0; page < directory_.size(); ++page) load_page(file, page);
}

}  // namespace shardwise::checkpoint
