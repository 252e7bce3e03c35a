#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

namespace shardwise {

/// Returns the text for errno.
std::string last_error();

/// Repeats a system call that a signal has cut short.
template <class Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

/// Owns a file descriptor. Failures are left in errno, for the owner to put in its own words.
class Descriptor {
 public:
  /// Takes what a call such as open() returned, which may be its failure.
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  [[nodiscard]] bool is_open() const { return number_ >= 0; }
  [[nodiscard]] int number() const { return number_; }

  /// Returns the bytes read, which fall short only at the end of the file, or -1 on failure.
  [[nodiscard]] std::int64_t read(std::int64_t offset, std::span<std::byte> bytes) const;

  /// Returns whether all were written.
  [[nodiscard]] bool write(std::int64_t offset, std::span<const std::byte> bytes) const;

  /// Claims disk space for these bytes. It fails too where the file system cannot do that.
  [[nodiscard]] bool allocate(std::int64_t offset, std::int64_t bytes) const;

  /// Returns whether that went well. Some file systems send a file only now.
  [[nodiscard]] bool close();

 private:
  int number_;
};

}  // namespace shardwise
