#include "engine/plan/bits.h"

#include <algorithm>
#include <vector>

#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise {

Bits Bits::resolve(const Options& options, std::span<const Parameter> parameters) {
  const Bits bits{options.state_bits, options.master_bits};
  if (bits.state != 32 && bits.state != 16 && bits.state != 8) {
    throw InvalidInput(concat("state_bits must be 32, 16 or 8, but is ", bits.state));
  }
  if (bits.master != 32 && bits.master != 24 && bits.master != 16) {
    throw InvalidInput(concat("master_bits must be 32, 24 or 16, but is ", bits.master));
  }
  const auto trains = [&](DType dtype) {
    return std::ranges::any_of(parameters, [&](const Parameter& p) {
      return p.group != Parameter::kNoGroup && p.trainable && p.weight.dtype == dtype;
    });
  };
  if (bits.master < 32 && (trains(DType::kFloat16) || !trains(DType::kBFloat16))) {
    throw InvalidInput(concat(
        "master_bits=", bits.master, " needs bfloat16 weights, which it takes as their masters' ",
        "first 16 bits, but ", trains(DType::kFloat16) ? "float16 ones are" : "none is",
        " trained; pass param_dtype=torch.bfloat16, or leave master_bits at 32"));
  }
  return bits;
}

void Bits::require_all_32(std::string_view optimizer) const {
  if (state == 32 && master == 32) return;
  const std::string_view name = state < 32 ? "state_bits" : "master_bits";
  throw InvalidInput(concat(name, " is for the built-in uncompressed rules, and ", optimizer,
                            " does not run as one; use the rule's class from shardwise.optim, or ",
                            "leave ", name, " at 32"));
}

std::string Bits::describe() const {
  std::vector<std::string> lines;
  if (state == 16) lines.emplace_back("each step rounds the moments to 16 bits, by up to 0.8%");
  if (state == 8) lines.emplace_back("each step rounds the moments to 8 bits, most by up to 6%");
  if (master == 24) lines.emplace_back("each step rounds the masters to 24 bits, by up to 0.003%");
  if (master == 16) lines.emplace_back("no masters: each step rounds the weights, by up to 0.8%");
  if (lines.empty()) return "";
  lines.emplace_back("this changes the maths; values go up or down at random");
  return join(lines, "\n");
}

}  // namespace shardwise
