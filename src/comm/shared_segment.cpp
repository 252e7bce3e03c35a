#include "comm/shared_segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "comm/messages.h"
#include "util/digest.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

std::string failure(std::string_view call) { return concat(call, ": ", last_error()); }

/// The result is equal for processes that can name each other's files. Those in different network
/// namespaces have been set apart on purpose, and count as different nodes.
std::uint64_t node_identity() {
  std::string identity;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> identity;
  for (const char* path : {"/proc/self/ns/pid", "/proc/self/ns/net"}) {
    struct stat status {};
    stat(path, &status);
    identity += concat(" ", status.st_ino);
  }
  return digest(identity);
}

/// Each rank locks one byte, and the kernel lifts that lock when the rank's file is closed.
struct flock lock_of(int rank) {
  struct flock lock {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

struct SharedSegment::Address {
  std::int64_t process = 0;
  std::int64_t file = 0;
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
};

std::unique_ptr<SharedSegment> SharedSegment::open(Communicator& ranks, std::int64_t bytes,
                                                   std::string& why_not) {
  if (!are_equal(gather_values(ranks, node_identity()))) return nullptr;

  auto segment = std::make_unique<SharedSegment>();
  segment->bytes_ = bytes;
  Address address;
  std::string error_text = ranks.rank() == 0 ? segment->create(address) : "";
  address = gather_values(ranks, address).front();
  if (address.process != 0) {
    if (ranks.rank() != 0) error_text = segment->find(address);
    if (error_text.empty()) error_text = segment->map(ranks.rank());
  }
  why_not = first_error(ranks, error_text);
  return why_not.empty() ? std::move(segment) : nullptr;
}

std::string SharedSegment::create(Address& address) {
  rlimit limit{};
  // Going past this limit would raise a signal rather than fail.
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < static_cast<rlim_t>(bytes_)) {
    return concat("the limit on file sizes is below ", bytes_text(bytes_));
  }
  file_ = Descriptor(memfd_create("shardwise", MFD_CLOEXEC));
  if (!file_.is_open()) return failure("memfd_create");
  if (fchmod(file_.number(), S_IRUSR | S_IWUSR) != 0) return failure("fchmod");
  // All pages are claimed now, since failing to get one later would raise a signal too.
  if (!file_.allocate(0, bytes_)) return failure(concat("taking ", bytes_text(bytes_)));
  struct stat status {};
  if (fstat(file_.number(), &status) != 0) return failure("fstat");
  address = {getpid(), file_.number(), status.st_dev, status.st_ino};
  return "";
}

std::string SharedSegment::find(const Address& address) {
  const std::string path = concat("/proc/", address.process, "/fd/", address.file);
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return failure(path);
  if (status.st_dev != address.device || status.st_ino != address.inode) {
    return path + " is another file";
  }
  file_ = Descriptor(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  return file_.is_open() ? "" : failure(path);
}

std::string SharedSegment::map(int rank) {
  struct flock lock = lock_of(rank);
  if (fcntl(file_.number(), F_OFD_SETLK, &lock) != 0) return failure("locking");
  void* pages = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file_.number(), 0);
  if (pages == MAP_FAILED) return failure("mmap");
  data_ = static_cast<std::byte*>(pages);
  madvise(pages, bytes_, MADV_DONTFORK);  // A data loader's workers have no use for it.
  return "";
}

SharedSegment::~SharedSegment() {
  if (data_ != nullptr) munmap(data_, bytes_);
}

bool SharedSegment::is_held_by(int rank) const {
  struct flock lock = lock_of(rank);
  return fcntl(file_.number(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace shardwise
