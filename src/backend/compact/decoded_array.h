#pragma once

#include <cstdint>

#include "backend/backend.h"

namespace shardwise {

/// This shows an encoded array as fp32 in host memory, for all that is no step: checkpoints, reads
/// and edits. What it has shown, it encodes again without loss, so a checkpoint needs no codes.
class DecodedArray {
 public:
  /// `stored` is an array of `size` elements, wherever state lives. Unless it is `read`, all
  /// values start as zero.
  DecodedArray(Backend& backend, Encoding encoding, TensorView stored, std::int64_t size,
               bool read);

  [[nodiscard]] const TensorView& values() const { return values_; }

  /// A master has no value until it is given its weights, which start at `offset`.
  void add_weights(std::int64_t offset, const TensorView& weights);

  /// Rounds the values to the nearest codes, and stores those.
  void store();

 private:
  [[nodiscard]] Codes codes() const { return Codes::in(on_host_.data, encoding_, values_.size); }

  Backend& backend_;
  Encoding encoding_;
  TensorView stored_;
  TensorView on_host_;
  TensorView values_;
};

}  // namespace shardwise
