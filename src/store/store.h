#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "backend/backend.h"

namespace shardwise {

/// Optimizer state or weight shards live here between uses, in numbered arrays that start at zero.
class Store {
 public:
  virtual ~Store() = default;

  /// Adds an array and returns its number.
  virtual std::size_t create(DType dtype, std::int64_t size) = 0;

  /// Frees an array, whose number must not be used again. Later arrays take its space.
  virtual void destroy(std::size_t array) = 0;

  /// Claims the space of all arrays so far, and of arrays of `later_bytes` that are yet to come.
  /// Throws InvalidInput if there is too little.
  virtual void reserve(std::int64_t /*later_bytes*/) {}

  /// Returns the array in the memory of Backend::allocate_state(). What is written there is kept
  /// once the last copy of the view is gone, so hold only the arrays of the bucket at hand.
  virtual TensorView open(std::size_t array, Access access) = 0;

  /// Says that the array will soon be opened for reading.
  virtual void prefetch(std::size_t /*array*/) {}

  /// Returns once all that was written is kept, or is known to be lost.
  virtual void flush() {}

  /// Says why the arrays can no longer be trusted, if so. Nothing above throws for that, so that a
  /// rank can stay in step with the others until it has told them.
  [[nodiscard]] virtual std::string failure() const { return ""; }

  /// Call this before overwriting every array.
  virtual void forget_failure() {}

  /// Returns the host memory through which the arrays stream, if they do.
  [[nodiscard]] virtual std::int64_t buffer_bytes() const { return 0; }
};

/// Keeps every array in memory.
std::unique_ptr<Store> make_memory_store(Backend& backend);

/// A store on disk keeps this much in memory, unless the arrays that are open at once take more.
inline constexpr std::int64_t kDiskBufferBytes = 256 << 20;

/// An array has at most this many elements, so that the buffers hold several buckets' arrays.
inline constexpr std::int64_t kLargestDiskArray = 1 << 22;

/// Keeps the arrays in a nameless file in `folder`, and streams them through host memory. Errors
/// call them `contents`.
std::unique_ptr<Store> make_disk_store(const std::filesystem::path& folder,
                                       std::int64_t buffer_bytes = kDiskBufferBytes,
                                       std::string contents = "the optimizer's state");

}  // namespace shardwise
