#include "backend/cpu/host_memory.h"

#include <sys/mman.h>

#include <atomic>
#include <cstddef>
#include <cstring>
#include <new>

#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise {
namespace {

constexpr std::int64_t kHugePage = 2 << 20;
constexpr std::align_val_t kCacheLine{64};

// A kernel walks several arrays in step. If they all start on a huge page, their elements compete
// for the same places in the caches and the same banks of memory, which can halve its speed.
std::size_t next_stagger() {
  constexpr std::size_t kPage = 4096;
  constexpr std::size_t kPositions = 13;
  static std::atomic<std::size_t> arrays = 0;
  return arrays++ % kPositions * kPage;
}

// Large arrays bypass malloc, so that they neither fragment its heap nor are zeroed twice.
std::shared_ptr<void> map_pages(std::int64_t bytes) {
  const std::size_t stagger = next_stagger();
  const std::size_t length = stagger + bytes;
  void* pages = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    throw Error(concat("out of host memory: could not allocate ", bytes_text(bytes)));
  }
  madvise(pages, length, MADV_HUGEPAGE);  // Only a hint.
  return {static_cast<std::byte*>(pages) + stagger, [=](void*) { munmap(pages, length); }};
}

std::shared_ptr<void> take_from_heap(std::size_t bytes) {
  void* data = std::memset(::operator new(bytes, kCacheLine), 0, bytes);
  return {data, [](void* block) { ::operator delete(block, kCacheLine); }};
}

}  // namespace

TensorView allocate_host(DType dtype, std::int64_t size) {
  const std::int64_t bytes = size * item_size(dtype);
  std::shared_ptr<void> owner = bytes >= kHugePage ? map_pages(bytes) : take_from_heap(bytes);
  void* data = owner.get();
  return {data, size, dtype, Device::kCpu, std::move(owner)};
}

}  // namespace shardwise
