#include "support/toy_model.h"

#include <cmath>

namespace shardwise::test {

ToyTensors awkward_tensors(const std::vector<DType>& dtypes) {
  ToyTensors tensors = {
      {.name = "embedding", .size = 700, .magnitude = 0.5},
      {.name = "one", .size = 1, .group = 1},
      {.name = "empty", .size = 0},
      {.name = "faint", .size = 129, .magnitude = 0.01},
      {.name = "two", .size = 2, .group = 1},
      {.name = "zero", .size = 127, .magnitude = 0},
      {.name = "block", .size = 128, .group = 1},
      {.name = "seven", .size = 7},
      {.name = "head", .size = 390, .group = 1, .magnitude = 0.2},
  };
  for (std::size_t i = 0; i < tensors.size(); ++i) tensors[i].dtype = dtypes[i % dtypes.size()];
  return tensors;
}

ToyModel::ToyModel(const ToyTensors& tensors, std::uint64_t seed) {
  Random random{seed};
  for (const ToyTensor& t : tensors) {
    const TensorView weight = make_tensor(random_values(random, t.size, t.magnitude), t.dtype);
    parameters_.push_back(
        {t.name, t.shape.empty() ? std::vector{t.size} : t.shape, weight, t.group, t.trainable});
  }
}

std::vector<TensorView> ToyModel::weights() const {
  std::vector<TensorView> views;
  views.reserve(size());
  for (const Parameter& p : parameters_) views.push_back(p.weight);
  return views;
}

TensorView ToyModel::gradient(std::size_t tensor, std::int64_t micro_batch,
                              double loss_scale) const {
  const TensorView& weight = parameters_[tensor].weight;
  Random random{tensor, static_cast<std::uint64_t>(micro_batch)};
  Values values = random_values(random, weight.size);
  // Stay clear of fp16's subnormals, where the scale would matter, and of its overflow at 65,536.
  for (double& value : values) value = (value + std::copysign(0x1p-10, value)) * loss_scale / 2;
  return make_tensor(values, weight.dtype);
}

void ToyModel::backward(Engine& engine, std::int64_t micro_batch) const {
  for (std::size_t tensor = size(); tensor-- > 0;) {
    const Parameter& p = parameters_[tensor];
    if (!p.trainable || p.group == Parameter::kNoGroup) continue;
    engine.add_gradient(tensor, gradient(tensor, micro_batch, engine.loss_scale()));
  }
  engine.finish_backward();
}

}  // namespace shardwise::test
