#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "engine/grads/grad_bucketer.h"
#include "engine/grads/overflow_guard.h"

namespace shardwise {

/// Reads and edits a gradient as DDP would hold it: as the mean over the ranks of each rank's sum.
/// The engine's own loss scale is divided out. After a step, it is the gradient that the step used.
///
/// A split tensor is read and written as a whole. A rank may read alone, and the others serve it.
/// See [Note: control exchanges].
class GradReader {
 public:
  GradReader(EngineContext& context, GradBucketer& grads, const OverflowGuard& guard);
  GradReader(const GradReader&) = delete;

  /// One exchange finds the norms of all tensors, and they are kept until the sums change.
  std::vector<double> norms(const std::vector<std::size_t>& tensors, float order);

  /// Returns the full gradient in fp32, on its weight's device.
  TensorView gather(std::size_t tensor);

  /// All ranks must make these edits alike. `values` are full and in fp32, and must not change.
  void clamp(std::size_t tensor, double low, double high);
  void overwrite(std::size_t tensor, TensorView values);

 private:
  /// Sends what this rank still holds back. Throws InvalidInput if there is no mean to work on.
  void prepare(const std::vector<std::size_t>& tensors);
  void ask(const Read& read);

  /// Returns what turns a sum into the mean.
  [[nodiscard]] double mean_factor() const;
  [[nodiscard]] NormTerm term_of(std::size_t tensor, float order) const;
  [[nodiscard]] std::optional<double> known_norm(std::size_t tensor, float order) const;
  [[nodiscard]] TensorView replaced_sum(std::size_t tensor) const;

  /// Collective among `ranks`. Returns the norm for each term, from all ranks' pieces.
  std::vector<double> measure(Communicator& ranks, const std::vector<Reducer::Piece>& pieces,
                              const std::vector<NormTerm>& terms) const;

  void serve_squares();
  void serve_norms(float order, int asker);
  TensorView serve_gradient(std::size_t tensor);

  EngineContext& context_;
  GradBucketer& grads_;
  Reducer& sums_ = grads_.sums();
  const OverflowGuard& guard_;
  TensorView gathered_;
};

}  // namespace shardwise
