#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "shardwise/engine.h"
#include "support/numbers.h"

namespace shardwise::test {

struct ToyTensor {
  std::string name;
  std::int64_t size = 0;
  DType dtype = DType::kFloat32;
  int group = 0;
  /// Of its weights. Gradients are all of order 1.
  double magnitude = 1;
  bool trainable = true;
  /// By default it is a vector.
  std::vector<std::int64_t> shape = {};
};

using ToyTensors = std::vector<ToyTensor>;

/// About 1,500 elements in groups 0 and 1: tensors that are empty, tiny, all zero, around a block,
/// across cuts, and 100 times apart in norm. They take the `dtypes` in turn.
ToyTensors awkward_tensors(const std::vector<DType>& dtypes = {DType::kFloat32});

/// Seeded weights and gradients. A gradient depends on the number of its micro-batch but not on the
/// weights, so every run sees the same ones however it deals them out. Copies share their weights.
class ToyModel {
 public:
  explicit ToyModel(const ToyTensors& tensors, std::uint64_t seed = 0);

  [[nodiscard]] std::size_t size() const { return parameters_.size(); }
  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  [[nodiscard]] std::vector<TensorView> weights() const;

  /// In the weight's dtype. A `loss_scale` that is a power of 2 changes no rounding.
  [[nodiscard]] TensorView gradient(std::size_t tensor, std::int64_t micro_batch,
                                    double loss_scale = 1) const;

  /// A whole backward pass over the trainable tensors.
  void backward(Engine& engine, std::int64_t micro_batch) const;

 private:
  std::vector<Parameter> parameters_;
};

}  // namespace shardwise::test
