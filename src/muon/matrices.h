// This says which matrices Muon sees in a tensor, and who orthogonalizes each.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "layout/split.h"
#include "rules/base/settings.h"
#include "shardwise/tensor.h"

namespace shardwise::muon {

/// This is one matrix of a tensor, in row-major order, and how its Newton-Schulz iteration runs.
struct Matrix {
  std::size_t tensor = 0;
  /// It starts at this element of the tensor.
  std::int64_t begin = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  /// Small matrices of a stack go several at a time. Their shape alone decides how many, since a
  /// batched product may round differently.
  std::int64_t count = 1;

  std::array<double, 3> coefficients = {};
  int steps = 0;
  double eps = 0;
  bool in_gram_form = false;
  bool in_fp32 = false;
  /// The result is multiplied by this. It is 1 unless the parts of a split differ in their rates.
  double factor = 1;

  [[nodiscard]] std::int64_t size() const { return count * rows * columns; }
  [[nodiscard]] double flops() const;
};

/// Replaces `values`, bf16 or fp32, by their orthogonalized matrix. The frontend supplies this,
/// since it has the matrix products. On a GPU it runs in order with the Backend's work.
using Orthogonalize = std::function<void(const TensorView& values, const Matrix& matrix)>;

struct TensorMatrices {
  std::vector<Matrix> matrices;
  /// The tensor's learning rate is its group's times this.
  float rate_factor = 1;
};

/// Throws InvalidInput, which starts with `who`, if a tensor of this shape does not suit `group`.
void check_shape(std::string_view who, std::span<const std::int64_t> shape, const Settings& group);

TensorMatrices matrices_of(std::size_t tensor, std::span<const std::int64_t> shape,
                           const Settings& group);

/// Returns whether no matrix of the tensor has elements in two slices.
bool are_whole_in_slices(const Split& split, const Settings& group);

struct OwnedMatrix {
  Matrix matrix;
  int owner = 0;
};

/// The matrices of a batch travel together, and their owners work on them at the same time.
using Batch = std::vector<OwnedMatrix>;

/// Deals the matrices out, dearest first, each to the rank that has the least work so far. So the
/// ranks' work is level after every batch. In one, a rank has a single matrix or at most
/// `most_elements`.
std::vector<Batch> deal(std::vector<Matrix> matrices, int ranks, std::int64_t most_elements);

/// Returns each rank's floating-point operations.
std::vector<double> work_by_rank(std::span<const Batch> batches, int ranks);

}  // namespace shardwise::muon
