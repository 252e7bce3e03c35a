// These SIMD kernels are single-threaded, and give the same bits on every instruction set.
#pragma once

#include "backend/backend.h"
#include "layout/layout.h"

namespace shardwise::cpu {

/// Each kernel does the `range` of one job, which starts on a block boundary.
struct Kernels {
  /// This names the instruction set, such as "AVX2".
  const char* target;
  void (*copy)(const Copy& job, Range range);
  void (*add)(const Sum& job, Range range);
  void (*scale)(const TensorView& view, float factor, Range range);
  void (*sum_squares)(const TensorView& view, Range range, ExactSum& sum);
  void (*clamp)(const Clamp& job, Range range);
  void (*sum_terms)(const NormPart& part, Range range, ExactSum& sum);
  void (*largest_key)(const NormPart& part, Range range, std::uint32_t& key);
  void (*refresh_master)(const Copy& job, Range range);
  void (*measure)(const UpdateSpan& span, Range range, NormSums& sums);
  void (*apply)(const UpdateSpan& span, Range range);
  void (*maximum)(const UpdateSpan& span, Range range, float& largest);
  void (*quantize)(const Quantize& job, Range range);
  void (*add_signs)(const SignSum& job, Range range, ExactSum& squares);
};

/// Returns the kernels for the best instruction set that this CPU has.
Kernels kernels();

}  // namespace shardwise::cpu
