#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/compact/encoding.h"
#include "backend/layer_norms.h"
#include "backend/norm_term.h"
#include "comm/communicator.h"
#include "rules/state_use.h"
#include "shardwise/tensor.h"
#include "util/lists.h"

namespace shardwise {

/// A CPU's caches still hold this many elements of one pass for the next.
inline constexpr std::int64_t kCachedElements = 1 << 20;

/// Says what will be done with some memory, and so which way it has to travel.
enum class Access : std::uint8_t {
  kRead,
  kUpdate,
  /// Every element that matters is written, and none is read.
  kOverwrite,
};

/// `to = from`, rounded to nearest even. The dtypes are equal, or one is fp32.
/// A `from` without data stands for zeros.
struct Copy {
  TensorView to;
  TensorView from;
};

inline std::vector<Copy> reversed(std::vector<Copy> copies) {
  for (Copy& copy : copies) std::swap(copy.to, copy.from);
  return copies;
}

inline TensorView bytes_of(const TensorView& view) {
  return {view.data, view.bytes(), DType::kByte, view.device, view.owner};
}

/// The result must only be read from.
inline TensorView bytes_of(std::string_view host) {
  return {const_cast<char*>(host.data()), std::ssize(host), DType::kByte};
}

/// `total (+)= terms[0] + terms[1] + ...` in fp32, strictly from left to right.
template <class Term>
struct SumOf {
  TensorView total;
  std::vector<Term> terms;
  /// Start from zero, whatever `total` holds.
  bool restart = false;
};
using Sum = SumOf<TensorView>;

/// Clamps fp32 `values` in place.
struct Clamp {
  TensorView values;
  Bounds bounds;
};

/// These are some of a tensor's elements, and what each adds to its norm.
struct NormPart {
  TensorView values;
  NormTerm term;
};

/// `*total` grows by the squares of `values`. Both are in the memory of the state.
struct SquaresInto {
  TensorView values;
  ExactSum* total = nullptr;
};

/// Each bit of a byte view, from bit `first` on, stands for `scale` or `-scale`.
struct Signs {
  TensorView bits;
  std::int64_t first = 0;
  float scale = 0;
};

/// Writes the signs of fp32 `values`, with 0 as plus, and leaves the quantisation error in them.
struct Quantize {
  TensorView values;
  Signs into;
};

/// This has at least one term.
using SignSum = SumOf<Signs>;

/// These are elements in the format of backend/block_scale.h: a byte each, and a bf16 per block.
struct Int8Blocks {
  TensorView codes;
  TensorView scales;
};

/// Encodes fp32 `values + errors`, and leaves in `errors` what that rounds away. A block whose
/// `values` are all zero stays zero, and like one that is not finite it keeps its errors.
struct Int8Encode {
  TensorView values;
  TensorView errors;
  Int8Blocks into;
};

using Int8Sum = SumOf<Int8Blocks>;

/// A span has one tensor's elements from a block boundary on, and all that a rule needs for them.
struct UpdateSpan {
  std::size_t tensor = 0;
  std::int64_t begin = 0;
  TensorView weight;
  TensorView gradient;
  /// Only a 16-bit weight has one. An element that does not round to its weight was changed by
  /// someone else, or is new, and is taken from the weight.
  float* master = nullptr;
  std::array<float*, kMaxState> state{};

  RuleOrPass rule = {};
  float gradient_scale = 1;
  /// This is in the memory of the state. Without it, the trust ratio is 1.
  LayerNorms* norms = nullptr;
  /// An array that is here is not above. Only built-in uncompressed rules have any.
  CompactArrays compact = {};
};

// These return the number of elements in a job.
inline std::int64_t size_of(const TensorView& view) { return view.size; }
inline std::int64_t size_of(const Copy& copy) { return copy.to.size; }
inline std::int64_t size_of(const Sum& sum) { return sum.total.size; }
inline std::int64_t size_of(const Clamp& job) { return job.values.size; }
inline std::int64_t size_of(const NormPart& part) { return part.values.size; }
inline std::int64_t size_of(const Quantize& job) { return job.values.size; }
inline std::int64_t size_of(const Int8Encode& job) { return job.values.size; }
inline std::int64_t size_of(const Int8Sum& sum) { return sum.total.size; }
inline std::int64_t size_of(const SignSum& sum) { return sum.total.size; }
inline std::int64_t size_of(const UpdateSpan& span) { return span.weight.size; }

// These merge the results of two pieces of a job: sums add up, and a maximum stays the largest.
inline void combine(ExactSum& total, const ExactSum& more) { total += more; }
inline void combine(float& largest, float other) { largest = std::max(largest, other); }
inline void combine(std::uint32_t& key, std::uint32_t other) { key = std::max(key, other); }
inline void combine(NormSums& total, const NormSums& more) {
  total[0] += more[0];
  total[1] += more[1];
}

/// All access to tensor memory goes through this, since it may be a GPU's. Calls take many jobs, so
/// that small tensors share a launch. No result depends on which block boundaries work is cut at.
///
/// Work on device memory runs later, in order. Work on host memory is done when its call returns,
/// but for add(). The views of a copy or of a sum may lie on different sides.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string describe() const = 0;

  /// The memory is filled with zeros.
  virtual TensorView allocate(DType dtype, std::int64_t size) = 0;

  /// Allocates what offload moves to the host: masters, state, sums and weight shards.
  virtual TensorView allocate_state(DType dtype, std::int64_t size) {
    return allocate(dtype, size);
  }

  /// Returns whether allocate_state() gives host memory, and allocate() does not.
  [[nodiscard]] virtual bool offloads() const { return false; }

  virtual void copy(std::span<const Copy> copies) = 0;
  void copy_one(const TensorView& to, const TensorView& from) { copy(std::array{Copy{to, from}}); }
  void zero(const TensorView& view) { copy_one(view, {}); }

  /// Returns a copy in the memory of allocate_state().
  TensorView clone_as_state(const TensorView& values) {
    TensorView clone = allocate_state(values.dtype, values.size);
    copy_one(clone, values);
    return clone;
  }

  /// Terms on a device may still be on their way to a total on the host. Later calls know that,
  /// but until finish() nobody else may use those totals, and nothing may change those terms.
  virtual void add(std::span<const Sum> sums) = 0;
  virtual void finish() {}

  /// Returns what holds the caller's stream up until the device has done the work so far. The CPU
  /// has done that already, and returns null.
  virtual Pending mark() { return nullptr; }

  /// The views must be fp32.
  virtual void scale(std::span<const TensorView> views, float factor) = 0;
  virtual void clamp(std::span<const Clamp> jobs) = 0;

  /// These return one result per job: the sum of the squares, the sum of the terms, and the largest
  /// key. The views must be fp32, except that on the host any floating dtype works.
  virtual std::vector<ExactSum> squares(std::span<const TensorView> views) = 0;
  virtual std::vector<ExactSum> sum_terms(std::span<const NormPart> parts) = 0;
  virtual std::vector<std::uint32_t> largest_keys(std::span<const NormPart> parts) = 0;

  ExactSum sum_squares(std::span<const TensorView> views) {
    return sum_over(squares(views), std::identity());
  }

  /// Unlike squares(), this does not wait for a GPU.
  virtual void add_squares(std::span<const SquaresInto> jobs) = 0;

  /// Makes fp32 masters (`to`) follow their 16-bit weights (`from`), as in UpdateSpan.
  virtual void refresh_masters(std::span<const Copy> masters) = 0;

  /// These are a layer-wise rule's passes. The first adds to each span's `norms`. The second finds
  /// the trust ratio from them, and takes one span for each tensor, with just its rule and norms.
  virtual void measure(std::span<const UpdateSpan> spans) = 0;
  virtual void find_trust(std::span<const UpdateSpan> tensors) = 0;
  virtual void apply(std::span<const UpdateSpan> spans) = 0;

  /// Returns for each span, the largest of 0 and of what its pass's candidate() gives.
  virtual std::vector<float> maxima(std::span<const UpdateSpan> spans) = 0;

  /// All of these jobs' views are in the memory of the state.
  virtual void encode_int8(std::span<const Int8Encode> jobs) = 0;
  virtual void add_int8(std::span<const Int8Sum> sums) = 0;

  virtual void quantize(std::span<const Quantize> jobs) = 0;

  /// Returns each new total's sum of squares.
  virtual std::vector<ExactSum> add_signs(std::span<const SignSum> sums) = 0;
};

std::unique_ptr<Backend> make_cpu_backend(int threads);

}  // namespace shardwise
