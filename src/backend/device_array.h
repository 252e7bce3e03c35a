#pragma once

#include <cstddef>
#include <vector>

#include "backend/backend.h"

namespace shardwise {

/// This is an array of kernels' results, which starts as zeros in the memory of the state.
template <class T>
class DeviceArray {
 public:
  DeviceArray(Backend& backend, std::size_t size)
      : backend_(&backend), bytes_(backend.allocate_state(DType::kByte, size * sizeof(T))) {}

  /// Only a back end may follow this pointer.
  [[nodiscard]] T* at(std::size_t index) const { return static_cast<T*>(bytes_.data) + index; }
  [[nodiscard]] const TensorView& bytes() const { return bytes_; }

  /// This waits for a GPU.
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(bytes_.size / sizeof(T));
    backend_->copy_one({values.data(), bytes_.size, DType::kByte}, bytes_);
    return values;
  }

 private:
  Backend* backend_;
  TensorView bytes_;
};

}  // namespace shardwise
