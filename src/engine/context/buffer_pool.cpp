#include "engine/context/buffer_pool.h"

#include "util/lists.h"

namespace shardwise {

TensorView BufferPool::take_as_state(DType dtype, std::int64_t size) {
  return take_from(backend_.offloads() ? offloaded_ : free_, dtype, size);
}

TensorView BufferPool::take_from(std::vector<TensorView>& pool, DType dtype, std::int64_t size) {
  const std::int64_t bytes = size * item_size(dtype);
  // The smallest free buffer that fits is best. Failing that, any free one is replaced.
  TensorView* chosen = nullptr;
  for (TensorView& buffer : pool) {
    if (buffer.owner.use_count() > 1) continue;
    if (chosen == nullptr || chosen->size < bytes ||
        (buffer.size >= bytes && buffer.size < chosen->size)) {
      chosen = &buffer;
    }
  }
  if (chosen == nullptr) chosen = &pool.emplace_back();
  if (chosen->owner == nullptr || chosen->size < bytes) {
    *chosen = &pool == &offloaded_ ? backend_.allocate_state(DType::kByte, bytes)
                                   : backend_.allocate(DType::kByte, bytes);
  }
  return {chosen->data, size, dtype, chosen->device, chosen->owner};
}

std::int64_t BufferPool::bytes() const {
  return sum_over(free_, &TensorView::size) + sum_over(offloaded_, &TensorView::size);
}

}  // namespace shardwise
