#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "layout/block.h"
#include "layout/device_mesh.h"
#include "layout/dtypes.h"

namespace shardwise {

struct Range {
  std::int64_t begin = 0;
  std::int64_t size = 0;
};

/// A segment is elements [begin, end) of a tensor, in logical index order, and where they lie.
struct Segment {
  std::size_t tensor = 0;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  /// This counts from the start of the bucket, or of the range that the segment was cut for.
  std::int64_t offset = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
  bool operator==(const Segment&) const = default;
};

/// Returns the elements of `full` that `segment` names. A view without data stays one.
inline TensorView elements_of(const TensorView& full, const Segment& segment) {
  return full.data == nullptr ? TensorView{} : full.slice(segment.begin, segment.size());
}

/// Returns where `segment` lies in a flat buffer.
inline TensorView place_of(const TensorView& flat, const Segment& segment) {
  return flat.slice(segment.offset, segment.size());
}

/// A bucket is tensors of the same dtypes that travel as one message. Each starts on a block.
struct Bucket {
  DTypes dtypes = {};
  /// The size includes padding to a whole number of blocks per rank.
  std::int64_t size = 0;
  std::vector<Segment> segments;
  /// This is the number of the Holders that share it. Those of unsplit tensors have 0.
  std::size_t holders = 0;

  /// Returns the `index`-th of `count` equal ranges.
  [[nodiscard]] Range share(int index, int count) const {
    return {size / count * index, size / count};
  }

  /// Returns what `range` holds, without the padding.
  [[nodiscard]] std::vector<Segment> segments_in(Range range) const;

  /// A bucket has room for the largest slice of each split tensor, so that all ranks have the same
  /// buckets. This returns it for slices of these sizes, in which a segment may be empty.
  [[nodiscard]] Bucket with_sizes(const std::function<std::int64_t(std::size_t)>& size_of) const;
};

struct TensorExtent {
  std::size_t tensor = 0;
  std::int64_t size = 0;
  DTypes dtypes = {};
  /// Tensors that differ in these share no bucket, since state is allocated by the bucket.
  std::size_t optimizer = 0;
  int state_kind = 0;
  std::size_t holders = 0;
};

std::int64_t default_bucket_size(int ranks);

/// Packs `tensors`, given in the order in which their gradients are expected, into buckets of about
/// `bucket_size` elements. The buckets come in the order in which they will be complete.
std::vector<Bucket> plan_buckets(std::span<const TensorExtent> tensors, int ranks,
                                 std::int64_t bucket_size);

}  // namespace shardwise
