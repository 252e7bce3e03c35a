#include "checkpoint/format/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

[[noreturn]] void fail_on(const Path& path, std::string_view verb) {
  const std::string cause = last_error();
  throw InvalidInput(concat("cannot ", verb, " ", in_quotes(path), ": ", cause));
}

/// Returns whether the last call failed because the file system has no such thing.
bool is_unsupported() { return errno == ENOSYS || errno == EOPNOTSUPP; }

void copy_in_order(const Path& from, const Path& to) {
  const File source = File::open(from);
  File copy = File::create(to);
  std::string buffer;
  const std::int64_t size = source.size();
  for (std::int64_t at = 0; at < size; at += std::ssize(buffer)) {
    buffer.resize(std::min<std::int64_t>(size - at, 4 << 20));
    source.read(at, buffer);
    copy.append(buffer);
  }
  copy.finish();
}

}  // namespace

File::File(const Path& path, int flags, std::string_view verb)
    : path_(path),
      descriptor_(uninterrupted([&] { return ::open(path.c_str(), flags | O_CLOEXEC, 0666); })) {
  if (!descriptor_.is_open()) fail_on(path_, verb);
}

File File::open(const Path& path) {
  File file(path, O_RDONLY | O_NONBLOCK, "open");
  struct stat status {};
  if (::fstat(file.descriptor_.number(), &status) != 0) fail_on(path, "open");
  if (!S_ISREG(status.st_mode)) throw InvalidInput(in_quotes(path) + " is not a regular file");
  return file;
}

File File::create(const Path& path) {
  // Truncating would write through a link, into a file that is someone else's.
  remove_quietly(path);
  return {path, O_WRONLY | O_CREAT | O_EXCL, "create"};
}

File File::open_folder(const Path& path) { return {path, O_RDONLY | O_DIRECTORY, "open"}; }

File File::open_for_locking(const Path& path) {
  try {
    // NFS locks only files that are open for writing.
    return {path, O_WRONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK, "create"};
  } catch (const InvalidInput&) {
    // An object store does not open what a killed job has left for writing.
    if (std::error_code unreachable; !std::filesystem::exists(path, unreachable)) throw;
    return open(path);
  }
}

std::int64_t File::size() const {
  struct stat status {};
  if (::fstat(descriptor_.number(), &status) != 0) fail_on(path_, "read");
  return status.st_size;
}

void File::read(std::int64_t offset, std::span<char> bytes) const {
  const std::int64_t count = descriptor_.read(offset, std::as_writable_bytes(bytes));
  if (count < 0) fail_on(path_, "read");
  if (count < std::ssize(bytes)) throw InvalidInput(in_quotes(path_) + " is truncated");
}

void File::reserve(std::int64_t bytes) const {
  // The file keeps its size, so that every write is still at its end.
  const auto claim = [&] {
    return ::fallocate(descriptor_.number(), FALLOC_FL_KEEP_SIZE, 0, bytes);
  };
  if (uninterrupted(claim) == 0) return;
  if (errno == ENOSPC || errno == EDQUOT || errno == EFBIG) fail_on(path_, "write");
}

void File::append(std::string_view bytes) {
  if (!descriptor_.write(end_, std::as_bytes(std::span(bytes)))) fail_on(path_, "write");
  // Small writes share pages with their neighbours, which would go to the disk again and again.
  constexpr std::size_t kWorthStarting = 256 << 10;
  if (bytes.size() >= kWorthStarting) {
    ::sync_file_range(descriptor_.number(), end_, std::ssize(bytes), SYNC_FILE_RANGE_WRITE);
  }
  end_ += std::ssize(bytes);
}

void File::sync() const {
  if (uninterrupted([&] { return ::fsync(descriptor_.number()); }) == 0) return;
  // Some network file systems have nothing to sync in a folder.
  if (errno != EINVAL && !is_unsupported()) fail_on(path_, "sync");
}

void File::finish() {
  sync();
  if (!descriptor_.close()) fail_on(path_, "write");
}

bool File::try_lock() const {
  // A file system without locks is no reason to refuse.
  if (::flock(descriptor_.number(), LOCK_EX | LOCK_NB) != 0) return errno != EWOULDBLOCK;
  struct stat held {};
  struct stat named {};
  return ::fstat(descriptor_.number(), &held) == 0 && ::stat(path_.c_str(), &named) == 0 &&
         held.st_ino == named.st_ino;
}

void replace_file(const Path& from, const Path& to) {
  if (::rename(from.c_str(), to.c_str()) == 0) return;
  try {
    if (!is_unsupported()) fail_on(to, "replace");
    copy_in_order(from, to);
  } catch (const InvalidInput& error) {
    throw InvalidInput(concat(error.what(), "; all that it should hold is in ", in_quotes(from)));
  }
  remove_quietly(from);
}

void remove_quietly(const Path& path) { ::unlink(path.c_str()); }

void make_folders(const Path& folder) {
  std::error_code unreachable;
  if (std::filesystem::is_directory(folder, unreachable)) return;
  const Path parent = folder.has_parent_path() ? folder.parent_path() : ".";
  if (parent != folder) make_folders(parent);
  if (::mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) fail_on(folder, "create");
  if (!std::filesystem::is_directory(folder, unreachable)) {
    throw InvalidInput(in_quotes(folder) + " exists, but is not a folder");
  }
  File::open_folder(parent).sync();
}

}  // namespace shardwise::checkpoint
