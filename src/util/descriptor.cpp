#include "util/descriptor.h"

#include <fcntl.h>
#include <unistd.h>

#include <system_error>

namespace shardwise {

std::string last_error() { return std::generic_category().message(errno); }

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  return *this;
}

Descriptor::~Descriptor() {
  if (is_open()) ::close(number_);
}

std::int64_t Descriptor::read(std::int64_t offset, std::span<std::byte> bytes) const {
  std::int64_t done = 0;
  while (done < std::ssize(bytes)) {
    const ssize_t count = uninterrupted(
        [&] { return ::pread(number_, bytes.data() + done, bytes.size() - done, offset + done); });
    if (count < 0) return -1;
    if (count == 0) break;
    done += count;
  }
  return done;
}

bool Descriptor::write(std::int64_t offset, std::span<const std::byte> bytes) const {
  for (std::int64_t done = 0; done < std::ssize(bytes);) {
    const ssize_t count = uninterrupted(
        [&] { return ::pwrite(number_, bytes.data() + done, bytes.size() - done, offset + done); });
    if (count == 0) errno = ENOSPC;
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

// posix_fallocate would write every block where the file system lacks this call.
bool Descriptor::allocate(std::int64_t offset, std::int64_t bytes) const {
  return uninterrupted([&] { return ::fallocate(number_, 0, offset, bytes); }) == 0;
}

bool Descriptor::close() { return ::close(std::exchange(number_, -1)) == 0 || errno == EINTR; }

}  // namespace shardwise
