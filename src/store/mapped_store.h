#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "shardwise/tensor.h"
#include "store/mapped_file.h"

namespace shardwise {

/// This keeps arrays in a nameless file, for code that knows nothing of the disk.
///
/// An array is ordinary memory at all times, so no value depends on what is evicted when. Callers
/// say which arrays they are about to use. The store then evicts those used longest ago, from the
/// page cache too, and reads ahead those that came next the last time.
class MappedStore : public std::enable_shared_from_this<MappedStore> {
 public:
  /// Memory holds this many times the largest array of the latest uses, or `least_limit` bytes if
  /// that is more. Only the arrays of a single use() can exceed that.
  static constexpr std::int64_t kResidentArrays = 6;
  static constexpr std::int64_t kLeastLimit = 32 << 20;
  /// A smaller array would waste most of its page, so callers keep it in memory.
  static constexpr std::int64_t kSmallestArray = 4096;

  /// Throws InvalidInput, with the cause, if the folder cannot hold the file.
  static std::shared_ptr<MappedStore> make(const std::filesystem::path& folder,
                                           std::int64_t least_limit = kLeastLimit);

  /// These throw InvalidInput if there is too little space, and Error after a failure. An array
  /// starts as zeros or as a copy of host memory. It keeps the store alive, and is freed with its
  /// last view.
  void require_room(std::int64_t bytes) const;
  TensorView allocate(DType dtype, std::int64_t size);
  TensorView copy_of(const TensorView& values);

  [[nodiscard]] bool holds(const void* address) const;

  /// Brings in the arrays that these addresses lie in. Other addresses are passed over.
  void use(std::span<const void* const> addresses);
  void use(const TensorView& view) { use({&view.data, 1}); }

  /// This is use() for a pass that has an order of its own, and knows what comes `next`.
  void use_in_pass(std::span<const void* const> addresses, std::span<const void* const> next);

  /// Does use() in whichever store holds the view, if any does. Throws Error after its failure.
  static void use_in_any(const TensorView& view);

  /// Returns once all arrays are on the disk alone, or are known to be lost.
  void evict_all();

  /// Says why the arrays are lost, if they are. They can still be accessed, but keep no values.
  /// As with a Store, nothing throws for that unless it says so, so that ranks can stay in step.
  [[nodiscard]] std::string failure() const;
  void require_intact() const;

  /// Call this before overwriting every array. Throws Error if the disk is still unusable.
  void forget_failure();

  /// Asks the kernel how much of the file is in memory.
  [[nodiscard]] std::int64_t resident_bytes() const;

 private:
  struct Array;
  using Arrays = std::list<Array*>;
  enum class State : std::uint8_t { kOnDisk, kResident, kWriting };

  struct Array {
    MappedFile::Pages pages;
    State state = State::kOnDisk;
    /// This is the number of the latest use that it was part of.
    std::int64_t used_in = 0;
    Arrays::iterator in_history = {};
    /// This is its place in `resident_` or `writing_`, as its state says.
    Arrays::iterator in_queue = {};
    std::future<void> transfer = {};

    [[nodiscard]] std::int64_t bytes() const { return std::ssize(pages); }
  };

  MappedStore(const std::filesystem::path& folder, std::int64_t least_limit);

  void release(std::byte* address);
  [[nodiscard]] Array* find(const void* address) const;
  [[nodiscard]] std::int64_t limit() const;
  [[nodiscard]] std::vector<Array*> find_all(std::span<const void* const> addresses) const;
  void begin_use(std::span<Array* const> wanted);
  void bring_in(Array& array);
  void read_ahead(std::span<Array* const> next);
  void make_room(std::int64_t bytes);
  void start_evicting(Array& array);
  [[nodiscard]] MappedFile::Pages gap_around(const Array& array) const;
  void move(Array& array, State state);
  void await(Array& array);
  void attempt(const std::function<void()>& transfer);

  MappedFile file_;
  std::int64_t least_limit_;
  pid_t process_;
  /// Any thread may drop the last view of an array.
  mutable std::recursive_mutex mutex_;
  std::map<const std::byte*, std::unique_ptr<Array>> arrays_;
  /// These have the oldest first. The history has all arrays, in the order of their last use.
  Arrays history_;
  Arrays resident_;
  Arrays writing_;
  std::int64_t resident_bytes_ = 0;
  std::int64_t writing_bytes_ = 0;
  std::int64_t uses_ = 0;
  std::deque<std::int64_t> latest_sizes_;
  std::string failure_;
};

}  // namespace shardwise
