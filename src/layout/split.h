// Tensor and expert parallelism cut a tensor into slices, as a DTensor's placements do. The engine
// then shards each slice among the ranks that hold it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "layout/layout.h"
#include "layout/shape.h"

namespace shardwise {

/// This is a Shard placement on a mesh axis of `size` ranks. With a `split_factor` above 1, the
/// dimension is cut into that many parts first, and a slice has its chunk of each.
struct SplitAxis {
  int dim = 0;
  int size = 1;
  int split_factor = 1;

  bool operator==(const SplitAxis&) const = default;
};

/// The axes apply in order. Slices are numbered with the last axis varying fastest.
struct Split {
  /// This is the shape of the whole tensor.
  Shape shape;
  std::vector<SplitAxis> axes;

  /// Throws InvalidInput unless the axes fit the shape. The message continues a sentence.
  void check() const;

  /// Returns "[8, 4] split 2 ways along dimension 1", for example.
  [[nodiscard]] std::string text() const;

  bool operator==(const Split&) const = default;
};

/// A slice has some indices of each dimension. Its elements keep the order that they have in the
/// whole tensor, and it may have none.
class Slice {
 public:
  /// These elements are consecutive both in the slice and in the whole tensor.
  struct Run {
    std::int64_t in_slice = 0;
    std::int64_t in_whole = 0;
    std::int64_t size = 0;
  };

  /// Returns all slices of a checked split, in order. None is larger than the first.
  static std::vector<Slice> all_of(const Split& split);

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] const std::vector<Range>& indices(std::size_t dim) const { return kept_.at(dim); }

  /// Returns where it would start if all slices were laid end to end.
  [[nodiscard]] std::int64_t start() const { return start_; }

  /// Returns which of its elements are among these of the whole tensor.
  [[nodiscard]] Range within(Range whole) const;

  /// Returns where these elements of the slice lie in the whole tensor.
  [[nodiscard]] std::vector<Run> runs(Range elements) const;

 private:
  Slice(const Split& split, int number, std::int64_t start);
  [[nodiscard]] std::int64_t count_before(std::int64_t whole) const;

  Shape whole_;
  Shape shape_;
  std::vector<std::vector<Range>> kept_;
  std::int64_t size_ = 0;
  std::int64_t start_ = 0;
  /// Every dimension from this one on is whole.
  std::size_t first_whole_ = 0;
};

}  // namespace shardwise
