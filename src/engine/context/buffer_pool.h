#pragma once

#include <cstdint>
#include <vector>

#include "backend/backend.h"

namespace shardwise {

/// Messages reuse this memory. A buffer is free again when the last view of it is gone.
class BufferPool {
 public:
  explicit BufferPool(Backend& backend) : backend_(backend) {}

  /// Its contents are arbitrary.
  TensorView take(DType dtype, std::int64_t size) { return take_from(free_, dtype, size); }

  /// This is take() for the memory of Backend::allocate_state().
  TensorView take_as_state(DType dtype, std::int64_t size);

  [[nodiscard]] std::int64_t bytes() const;

 private:
  TensorView take_from(std::vector<TensorView>& pool, DType dtype, std::int64_t size);

  Backend& backend_;
  std::vector<TensorView> free_;
  std::vector<TensorView> offloaded_;
};

}  // namespace shardwise
