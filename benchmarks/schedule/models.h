// These are the shapes and the arithmetic of decoders, as Hugging Face Transformers builds them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "schedule/trace.h"

namespace shardwise::schedule {

inline constexpr std::int64_t kSequenceLength = 4096;

struct Architecture {
  std::string_view name;
  int blocks = 0;
  std::int64_t width = 0;
  /// This is the width of the keys, which grouped-query attention makes smaller.
  std::int64_t key_width = 0;
  std::int64_t intermediate = 0;
  std::int64_t vocabulary = 32'000;
  int experts = 1;
  int experts_per_token = 1;
};

inline constexpr Architecture kLlama7B{"Llama 7B", 32, 4096, 4096, 11'008};
inline constexpr Architecture kLlama70B{"Llama 70B", 80, 8192, 1024, 28'672};
inline constexpr Architecture kMixtral{"Mixtral 8x7B", 32, 4096, 1024, 14'336, 32'000, 8, 2};

struct Weight {
  std::string name;
  std::int64_t size = 0;
  /// These are of the forward's matrix products for one token. The backward has twice as many.
  double flops = 0;
};

/// Queues the forward through a weight, if it has a matrix product.
inline void add_compute(Trace& trace, const Weight& weight, std::int64_t tokens) {
  if (weight.flops > 0) trace.add(Compute{weight.flops * static_cast<double>(tokens)});
}

/// The lists hold positions in `weights`, in the order in which the forward uses them.
struct Model {
  using Positions = std::vector<std::size_t>;

  explicit Model(const Architecture& architecture);

  [[nodiscard]] std::int64_t size() const;

  /// They are in the order of named_parameters(), which is not quite that of the forward.
  std::vector<Weight> weights;
  Positions embedding;
  std::vector<Positions> blocks;
  Positions head;
};

}  // namespace shardwise::schedule
