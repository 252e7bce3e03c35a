#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "comm/communicator.h"

namespace shardwise {

/// One step of a built-in rule over many tensors, wherever their elements lie.
/// In order: include() each tensor; if adapts(), measure() all spans and exchange_norms(); apply().
class RuleStep {
 public:
  RuleStep(const RuleKind& kind, std::span<const Settings> groups, std::size_t tensors,
           float gradient_scale);

  /// The tensor has a gradient. Advances its clock, but for `steps`: the caller has done that.
  void include(std::size_t tensor, std::size_t group, StepCounts& counts);

  /// Whether any tensor needs its norms.
  [[nodiscard]] bool adapts() const { return !norms_.empty(); }

  /// What measure() or apply() does to the state.
  [[nodiscard]] StateUse use(Phase phase) const;

  void measure(Backend& backend, std::vector<UpdateSpan> spans);

  /// Collective among the ranks that hold the tensors' other elements.
  void exchange_norms(Communicator& holders);

  /// In place of measure() to apply(), for spans that are whole tensors.
  void step_full_tensors(Backend& backend, std::span<const UpdateSpan> full);

  void apply(Backend& backend, std::vector<UpdateSpan> spans) const;

  [[nodiscard]] float trust(std::size_t tensor) const { return tensors_[tensor].trust; }

 private:
  struct Prepared {
    AnyRule rule;
    StepCounts after;
  };

  struct Tensor {
    const AnyRule* rule = nullptr;
    /// Its entry in `norms_`, if it adapts.
    std::optional<std::size_t> norms;
    float trust = 1;
  };

  void find_trust(Tensor& tensor) const;
  void complete(std::vector<UpdateSpan>& spans) const;

  const RuleKind& kind_;
  std::span<const Settings> groups_;
  float gradient_scale_;
  /// Tensors of one group mostly agree on the time, and then share their coefficients.
  std::map<std::pair<std::size_t, StepCounts>, Prepared> prepared_;
  std::vector<Tensor> tensors_;
  std::vector<NormSums> norms_;
};

}  // namespace shardwise
