#include "store/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <tuple>

#include "layout/block.h"
#include "shardwise/error.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

constexpr std::int64_t kMappingBytes = 1 << 30;
constexpr std::int64_t kHugePage = 2 << 20;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;
/// This is MADV_POPULATE_READ, which older headers lack. Linux before 5.14 refuses it.
constexpr int kPopulate = 22;

std::int64_t page_size() { return ::sysconf(_SC_PAGESIZE); }

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& folder) : file_(folder) {
  ::munmap(map(nullptr, 0, page_size(), /*huge=*/false), page_size());
}

MappedFile::~MappedFile() {
  for (const Mapping& m : mappings_) ::munmap(m.place.pages.data(), m.place.pages.size());
}

std::byte* MappedFile::map(std::byte* at, std::int64_t offset, std::size_t bytes, bool huge) const {
  const int flags = MAP_SHARED | (at == nullptr ? 0 : MAP_FIXED);
  void* pages = ::mmap(at, bytes, kReadWrite, flags, file_.descriptor().number(), offset);
  if (pages == MAP_FAILED) {
    const std::string cause = last_error();
    throw InvalidInput(concat("a custom optimizer needs to map its file in offload_dir ",
                              in_quotes(file_.folder()), " into memory, but cannot: ", cause));
  }
  // A core dump would otherwise read all of the file.
  ::madvise(pages, bytes, MADV_DONTDUMP);
  // Where the file system has huge pages, they save a fault for every small page that is written.
  if (huge) ::madvise(pages, bytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(pages);
}

void MappedFile::require_room(std::int64_t bytes) const {
  file_.require_room(bytes - sum_over(spare_, [](const auto& s) { return std::ssize(s.second); }));
}

MappedFile::Pages MappedFile::take_spare(std::int64_t bytes) {
  const auto spare = spare_.lower_bound(bytes);
  if (spare == spare_.end() || std::ssize(spare->second) >= 2 * bytes) return {};
  const Pages pages = spare->second;
  // They should have their space still, so a disk that is full by now is no obstacle.
  if (!file_.descriptor().allocate(place_of(pages, pages.data()).offset, std::ssize(pages))) {
    claim(pages);
  }
  spare_.erase(spare);
  if (!punches_holes_) std::memset(pages.data(), 0, pages.size());
  return pages;
}

MappedFile::Pages MappedFile::take_fresh(std::int64_t bytes, bool huge) {
  auto roomy = std::ranges::find_if(mappings_, [&](const Mapping& m) {
    return m.has_huge_pages == huge && m.used + bytes <= std::ssize(m.place.pages);
  });
  if (roomy == mappings_.end()) {
    const std::int64_t offset =
        sum_over(mappings_, [](const Mapping& m) { return std::ssize(m.place.pages); });
    const auto size = static_cast<std::size_t>(round_up(bytes, kMappingBytes));
    roomy = mappings_.insert(roomy, {{{map(nullptr, offset, size, huge), size}, offset}, huge});
  }
  const Pages pages = roomy->place.pages.subspan(roomy->used, bytes);
  claim(pages);
  roomy->used += bytes;
  return pages;
}

// A write to one page may make the file system look for room for all of its huge page.
void MappedFile::claim(Pages pages) {
  const std::int64_t offset = place_of(pages, pages.data()).offset;
  file_.claim(offset, round_up(offset + std::ssize(pages), kHugePage) - offset);
}

MappedFile::Pages MappedFile::take(std::int64_t bytes) {
  const bool huge = round_up(bytes, kHugePage) <= bytes + bytes / 4;
  const std::int64_t size = round_up(bytes, huge ? kHugePage : page_size());
  const Pages spare = take_spare(size);
  return spare.empty() ? take_fresh(size, huge) : spare;
}

void MappedFile::give_back(Pages pages) {
  const std::int64_t offset = place_of(pages, pages.data()).offset;
  const auto punch_hole = [&] {
    return ::fallocate(file_.descriptor().number(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                       offset, std::ssize(pages));
  };
  if (uninterrupted(punch_hole) != 0) punches_holes_ = false;
  std::ignore = file_.descriptor().allocate(offset, std::ssize(pages));
  spare_.emplace(pages.size(), pages);
}

MappedFile::Place MappedFile::place_of(Pages pages, const std::byte* inside) const {
  const Place& whole =
      std::ranges::find_if(mappings_, [&](const Mapping& m) {
        return m.place.pages.data() <= inside && inside < std::to_address(m.place.pages.end());
      })->place;
  std::byte* begin = std::max(pages.data(), whole.pages.data());
  std::byte* end = std::min(std::to_address(pages.end()), std::to_address(whole.pages.end()));
  return {{begin, end}, whole.offset + (begin - whole.pages.data())};
}

void MappedFile::read(Pages pages) const {
  const auto populate = [&] { return ::madvise(pages.data(), pages.size(), kPopulate); };
  if (uninterrupted(populate) != 0 && (errno == EFAULT || errno == EHWPOISON)) {
    file_.fail("reading", "the disk has failed, or the file has been cut short");
  }
}

void MappedFile::evict(const Place& place, const Place& around) const {
  const int file = file_.descriptor().number();
  // The page cache keeps pages that are mapped or dirty. Unmapping these ones loses no value.
  ::madvise(around.pages.data(), around.pages.size(), MADV_DONTNEED);
  const auto write = [&] {
    // Unlike msync, this waits neither for the journal nor for the disk's own cache.
    const int result = ::sync_file_range(
        file, place.offset, std::ssize(place.pages),
        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
    return result != 0 && errno == ENOSYS ? ::fdatasync(file) : result;
  };
  if (uninterrupted(write) != 0) file_.fail("writing", last_error());
  ::posix_fadvise(file, around.offset, std::ssize(around.pages), POSIX_FADV_DONTNEED);
}

void MappedFile::evict_all() const {
  const int file = file_.descriptor().number();
  for (const Mapping& m : mappings_) {
    ::madvise(m.place.pages.data(), m.place.pages.size(), MADV_DONTNEED);
  }
  if (uninterrupted([&] { return ::fdatasync(file); }) != 0) file_.fail("writing", last_error());
  ::posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
}

void MappedFile::detach() const {
  for (const Mapping& m : mappings_) {
    std::ignore = ::mmap(m.place.pages.data(), m.place.pages.size(), kReadWrite,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  }
}

void MappedFile::attach() {
  const auto empty = [&] { return ::ftruncate(file_.descriptor().number(), 0); };
  if (uninterrupted(empty) != 0) file_.fail("writing", last_error());
  for (const Mapping& m : mappings_) {
    if (m.used > 0) claim(m.place.pages.first(m.used));
  }
  for (const Mapping& m : mappings_)
    map(m.place.pages.data(), m.place.offset, m.place.pages.size(), m.has_huge_pages);
}

std::int64_t MappedFile::resident_bytes() const {
  std::int64_t count = 0;
  for (const Mapping& m : mappings_) {
    std::vector<unsigned char> flags(m.used / page_size());
    ::mincore(m.place.pages.data(), m.used, flags.data());
    count += std::ranges::count_if(flags, [](unsigned char flag) { return (flag & 1) != 0; });
  }
  return count * page_size();
}

}  // namespace shardwise
