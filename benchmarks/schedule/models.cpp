#include "schedule/models.h"

#include "util/lists.h"

namespace shardwise::schedule {
namespace {

std::size_t add(Model& model, const std::string& name, std::int64_t size, double flops = 0) {
  model.weights.push_back({name, size, flops});
  return model.weights.size() - 1;
}

/// A token meets `share` of the matrix, with a multiplication and an addition for each element.
std::size_t add_matrix(Model& model, const std::string& name, std::int64_t size, double share = 1) {
  return add(model, name, size, 2 * share * static_cast<double>(size));
}

Model::Positions add_mlp(Model& model, const std::string& prefix, const Architecture& a) {
  const std::int64_t size = a.width * a.intermediate;
  if (a.experts == 1) {
    return {add_matrix(model, prefix + "gate_proj", size),
            add_matrix(model, prefix + "up_proj", size),
            add_matrix(model, prefix + "down_proj", size)};
  }
  const double share = static_cast<double>(a.experts_per_token) / a.experts;
  return {add_matrix(model, prefix + "gate", a.experts * a.width),
          add_matrix(model, prefix + "experts.gate_up_proj", 2 * size * a.experts, share),
          add_matrix(model, prefix + "experts.down_proj", size * a.experts, share)};
}

Model::Positions add_block(Model& model, const std::string& prefix, const Architecture& a) {
  const std::size_t query = add_matrix(model, prefix + "q_proj", a.width * a.width);
  const std::size_t key = add_matrix(model, prefix + "k_proj", a.width * a.key_width);
  const std::size_t value = add_matrix(model, prefix + "v_proj", a.width * a.key_width);
  const std::size_t output = add_matrix(model, prefix + "o_proj", a.width * a.width);
  // Causal attention has two products with half of the sequence, and no weight of its own.
  model.weights[value].flops += static_cast<double>(2 * kSequenceLength * a.width);
  const Model::Positions mlp = add_mlp(model, prefix + "mlp.", a);
  const std::size_t first_norm = add(model, prefix + "input_layernorm", a.width);
  const std::size_t second_norm = add(model, prefix + "post_attention_layernorm", a.width);

  Model::Positions block = {first_norm, query, key, value, output, second_norm};
  block.insert(block.end(), mlp.begin(), mlp.end());
  return block;
}

}  // namespace

Model::Model(const Architecture& architecture) {
  const std::int64_t table = architecture.vocabulary * architecture.width;
  embedding = {add(*this, "embed_tokens", table)};
  for (int block = 0; block < architecture.blocks; ++block) {
    blocks.push_back(add_block(*this, "layers." + std::to_string(block) + ".", architecture));
  }
  head = {add(*this, "norm", architecture.width), add_matrix(*this, "lm_head", table)};
}

std::int64_t Model::size() const { return sum_over(weights, &Weight::size); }

}  // namespace shardwise::schedule
