#include <algorithm>
#include <cstring>
#include <future>
#include <list>
#include <map>
#include <utility>
#include <vector>

#include "backend/cpu/host_memory.h"
#include "layout/block.h"
#include "shardwise/error.h"
#include "store/scratch_file.h"
#include "store/store.h"

namespace shardwise {
namespace {

/// Each buffer's read or write has a thread, and more at once would not make a disk faster.
constexpr std::size_t kMostBuffers = 32;

TensorView allocate_aligned(std::int64_t bytes) {
  const TensorView loose = allocate_host(DType::kByte, bytes + ScratchFile::kAlignment);
  const auto address = reinterpret_cast<std::intptr_t>(loose.data);
  return loose.slice(round_up(address, ScratchFile::kAlignment) - address, bytes);
}

class DiskStore final : public Store {
 public:
  DiskStore(const std::filesystem::path& folder, std::int64_t buffer_bytes, std::string contents)
      : file_(folder, std::move(contents)), budget_(buffer_bytes) {}

  std::size_t create(DType dtype, std::int64_t size) override {
    const std::int64_t bytes = round_up(size * item_size(dtype), ScratchFile::kAlignment);
    arrays_.push_back({.dtype = dtype, .size = size, .offset = take_space(bytes), .bytes = bytes});
    return arrays_.size() - 1;
  }

  void destroy(std::size_t array) override {
    if (Buffer* buffer = holder_of(array)) {
      buffer->dirty = false;
      // A write that is under way must not land on the array that comes next.
      if (buffer->state != State::kOpen) retire(*buffer);
    }
    free_space(arrays_.at(array).offset, arrays_[array].bytes);
  }

  void reserve(std::int64_t later_bytes) override { file_.reserve(end_ + later_bytes); }

  TensorView open(std::size_t array, Access access) override {
    Buffer* buffer = holder_of(array);
    if (buffer == nullptr) {
      buffer = &claim(arrays_.at(array).bytes);
      start_reading(*buffer, array, /*zeros=*/access == Access::kOverwrite);
    }
    await(*buffer);
    buffer->state = State::kOpen;
    buffer->dirty |= access != Access::kRead;
    return {buffer->memory.data, arrays_[array].size, arrays_[array].dtype, Device::kCpu,
            buffer->memory.owner};
  }

  void prefetch(std::size_t array) override {
    if (holder_of(array) != nullptr) return;
    Buffer* buffer = try_claim(arrays_.at(array).bytes);
    if (buffer != nullptr) start_reading(*buffer, array, /*zeros=*/false);
  }

  void flush() override {
    take_back();
    for (Buffer& buffer : buffers_) {
      if (buffer.state != State::kOpen) retire(buffer);
    }
  }

  [[nodiscard]] std::string failure() const override { return failure_; }

  void forget_failure() override {
    flush();
    failure_.clear();
  }

  [[nodiscard]] std::int64_t buffer_bytes() const override {
    return sum_over(buffers_, [](const Buffer& buffer) { return buffer.memory.size; });
  }

 private:
  struct Array {
    DType dtype = DType::kFloat32;
    std::int64_t size = 0;
    /// These are its place in the file.
    std::int64_t offset = 0;
    std::int64_t bytes = 0;
    /// Until it is written it is all zeros, whatever the file holds.
    bool written = false;
  };

  enum class State : std::uint8_t { kFree, kReading, kOpen, kWriting };

  struct Buffer {
    TensorView memory;
    State state = State::kFree;
    std::size_t array = 0;
    bool dirty = false;
    /// This is the last member, so that it is waited for before the memory is freed.
    std::future<void> transfer = {};
  };

  /// Returns the offset of the first gap that is large enough, or else the file's end.
  std::int64_t take_space(std::int64_t bytes) {
    const auto gap = std::ranges::find_if(gaps_, [&](const auto& g) { return g.second >= bytes; });
    if (gap == gaps_.end()) return std::exchange(end_, end_ + bytes);
    const auto [offset, size] = *gap;
    gaps_.erase(gap);
    if (size > bytes) gaps_[offset + bytes] = size - bytes;
    return offset;
  }

  void free_space(std::int64_t offset, std::int64_t bytes) {
    if (bytes == 0) return;
    if (const auto after = gaps_.extract(offset + bytes)) bytes += after.mapped();
    if (auto before = gaps_.lower_bound(offset); before != gaps_.begin()) {
      if (--before; before->first + before->second == offset) {
        offset = before->first;
        bytes += before->second;
        gaps_.erase(before);
      }
    }
    if (offset + bytes == end_) {
      end_ = offset;
    } else {
      gaps_[offset] = bytes;
    }
  }

  Buffer* holder_of(std::size_t array) {
    const auto found = std::ranges::find_if(
        buffers_, [&](const Buffer& b) { return b.state != State::kFree && b.array == array; });
    return found == buffers_.end() ? nullptr : &*found;
  }

  [[nodiscard]] std::span<std::byte> bytes_in(const Buffer& buffer) const {
    return {static_cast<std::byte*>(buffer.memory.data),
            static_cast<std::size_t>(arrays_[buffer.array].bytes)};
  }

  void start_reading(Buffer& buffer, std::size_t array, bool zeros) {
    buffer.state = State::kReading;
    buffer.array = array;
    const std::span<std::byte> bytes = bytes_in(buffer);
    if (zeros || !arrays_[array].written || !failure_.empty()) {
      std::memset(bytes.data(), 0, bytes.size());
      return;
    }
    buffer.transfer =
        std::async(std::launch::async, &ScratchFile::read, &file_, arrays_[array].offset, bytes);
  }

  void start_writing(Buffer& buffer) {
    Array& array = arrays_[buffer.array];
    buffer.state = State::kWriting;
    buffer.transfer =
        std::async(std::launch::async, &ScratchFile::write, &file_, array.offset, bytes_in(buffer));
    array.written = true;
  }

  void await(Buffer& buffer) {
    try {
      if (buffer.transfer.valid()) buffer.transfer.get();
    } catch (const Error& error) {
      if (failure_.empty()) failure_ = error.what();
    }
  }

  void retire(Buffer& buffer) {
    await(buffer);
    buffer.state = State::kFree;
  }

  /// Starts writing what the caller has let go of, and frees what has been written.
  void take_back() {
    for (Buffer& buffer : buffers_) {
      if (buffer.state == State::kOpen && buffer.memory.owner.use_count() == 1) {
        buffer.state = State::kFree;
        if (std::exchange(buffer.dirty, false) && failure_.empty()) start_writing(buffer);
      } else if (buffer.state == State::kWriting &&
                 buffer.transfer.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
        retire(buffer);
      }
    }
  }

  /// Returns a buffer if the budget allows one without waiting. The buffer moves to the end of the
  /// list, so the oldest write is first.
  Buffer* try_claim(std::int64_t bytes) {
    take_back();
    const auto is_free = [](const Buffer& b) { return b.state == State::kFree; };
    const auto fitting = std::ranges::find_if(
        buffers_, [&](const Buffer& b) { return is_free(b) && b.memory.size >= bytes; });
    if (fitting != buffers_.end()) {
      buffers_.splice(buffers_.end(), buffers_, fitting);
      return &*fitting;
    }
    if (!has_room_for(bytes)) buffers_.remove_if(is_free);
    return has_room_for(bytes) ? &add_buffer(bytes) : nullptr;
  }

  Buffer& claim(std::int64_t bytes) {
    for (;;) {
      if (Buffer* buffer = try_claim(bytes)) return *buffer;
      const auto oldest = std::ranges::find(buffers_, State::kWriting, &Buffer::state);
      if (oldest == buffers_.end()) return add_buffer(bytes);
      retire(*oldest);
    }
  }

  [[nodiscard]] bool has_room_for(std::int64_t bytes) const {
    return buffer_bytes() + bytes <= budget_ && buffers_.size() < kMostBuffers;
  }

  Buffer& add_buffer(std::int64_t bytes) {
    return buffers_.emplace_back(Buffer{allocate_aligned(bytes)});
  }

  ScratchFile file_;
  std::int64_t budget_;
  std::vector<Array> arrays_;
  std::int64_t end_ = 0;
  /// These are the sizes of the unused stretches before the end, by offset.
  std::map<std::int64_t, std::int64_t> gaps_;
  std::string failure_;
  std::list<Buffer> buffers_;
};

}  // namespace

std::unique_ptr<Store> make_disk_store(const std::filesystem::path& folder,
                                       std::int64_t buffer_bytes, std::string contents) {
  return std::make_unique<DiskStore>(folder, buffer_bytes, std::move(contents));
}

}  // namespace shardwise
