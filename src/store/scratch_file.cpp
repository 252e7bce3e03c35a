#include "store/scratch_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <tuple>

#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise {

bool takes_writes_at_offsets(const std::filesystem::path& folder) {
  std::string name = folder / "shardwise-XXXXXX";
  Descriptor probe(::mkostemp(name.data(), O_CLOEXEC));
  // A missing or full folder is another problem, which the caller will meet and report.
  if (!probe.is_open()) return true;
  std::array<std::byte, 1> byte{};
  const bool works = probe.write(1, byte) && probe.write(0, byte) && probe.read(1, byte) == 1;
  const bool is_full = !works && (errno == ENOSPC || errno == EDQUOT || errno == EFBIG);
  // An object store deletes no file that is still open.
  std::ignore = probe.close();
  ::unlink(name.c_str());
  return works || is_full;
}

ScratchFile::ScratchFile(std::filesystem::path folder, std::string contents)
    : folder_(std::move(folder)), contents_(std::move(contents)) {
  if (!takes_writes_at_offsets(folder_)) {
    throw InvalidInput(concat("offload_dir ", in_quotes(folder_), " is on a file system that ",
                              "writes files only from start to end, as a mounted object store ",
                              "does; use a folder on a local disk"));
  }
  std::string name = folder_ / "shardwise-XXXXXX";
  descriptor_ = Descriptor(::mkostemp(name.data(), O_CLOEXEC));
  if (!descriptor_.is_open()) {
    const std::string cause = last_error();
    throw InvalidInput(
        concat("offload_dir must be a folder that exists and can be written, but no ",
               "file can be made in ", in_quotes(folder_), ": ", cause));
  }
  ::unlink(name.c_str());
  direct_ = ::fcntl(descriptor_.number(), F_SETFL, O_DIRECT) == 0;
}

std::string ScratchFile::describe() const {
  struct statfs system {};
  if (::fstatfs(descriptor_.number(), &system) == 0 && system.f_type == TMPFS_MAGIC) {
    return "which is a tmpfs, so it saves no memory";
  }
  return direct_ ? "bypassing the page cache"
                 : "through the page cache, as its file system has no direct I/O";
}

void ScratchFile::reserve(std::int64_t bytes) {
  if (bytes <= reserved_) return;
  claim(reserved_, bytes - reserved_);
  reserved_ = bytes;
}

void ScratchFile::require_room(std::int64_t bytes) const {
  struct statfs system {};
  if (::fstatfs(descriptor_.number(), &system) != 0 || system.f_blocks == 0) return;
  const auto available = static_cast<std::int64_t>(system.f_bavail * system.f_frsize);
  if (bytes > available) refuse(bytes, bytes_text(available) + " is free");
}

void ScratchFile::claim(std::int64_t offset, std::int64_t bytes) const {
  // An allocation that is bound to fail would first fill the disk, for everybody.
  require_room(bytes);
  if (descriptor_.allocate(offset, bytes)) return;
  // Where space cannot be claimed, a mapping still needs the file to be long enough.
  const int file = descriptor_.number();
  if (errno == EOPNOTSUPP &&
      (::lseek(file, 0, SEEK_END) >= offset + bytes || ::ftruncate(file, offset + bytes) == 0)) {
    return;
  }
  refuse(bytes, "that cannot be claimed: " + last_error());
}

void ScratchFile::refuse(std::int64_t bytes, const std::string& cause) const {
  const bool has_some = ::lseek(descriptor_.number(), 0, SEEK_END) > 0;
  throw InvalidInput(concat("offload_dir ", in_quotes(folder_), " has too little space: this ",
                            "rank needs ", bytes_text(bytes), has_some ? " more" : "", " for ",
                            contents_, ", but ", cause));
}

void ScratchFile::read(std::int64_t offset, std::span<std::byte> bytes) const {
  const std::int64_t count = descriptor_.read(offset, bytes);
  if (count < 0) fail("reading", last_error());
  if (count < std::ssize(bytes)) fail("reading", "the file has been cut short");
}

void ScratchFile::write(std::int64_t offset, std::span<const std::byte> bytes) const {
  if (!descriptor_.write(offset, bytes)) fail("writing", last_error());
  // The page cache would keep a failure to itself.
  if (!direct_ && ::fdatasync(descriptor_.number()) != 0) fail("writing", last_error());
}

void ScratchFile::fail(std::string_view verb, std::string_view cause) const {
  throw Error(concat(verb, " ", contents_, " in ", in_quotes(folder_), " failed: ", cause));
}

}  // namespace shardwise
