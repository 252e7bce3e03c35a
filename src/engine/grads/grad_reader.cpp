#include "engine/grads/grad_reader.h"

#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "backend/host_values.h"
#include "comm/messages.h"
#include "comm/wait.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {

GradReader::GradReader(EngineContext& context, GradBucketer& grads, const OverflowGuard& guard)
    : context_(context), grads_(grads), guard_(guard) {
  Coordinator& coordinator = context.coordinator;
  coordinator.connect(Read::Kind::kSquares, [this](const Read&, int, bool) { serve_squares(); });
  coordinator.connect(Read::Kind::kNorms, [this](const Read& read, int asker, bool) {
    serve_norms(read.order, asker);
  });
  coordinator.connect(Read::Kind::kGradient, [this](const Read& read, int, bool wanted) {
    TensorView sum = serve_gradient(read.tensor);
    if (wanted) gathered_ = std::move(sum);
  });
}

void GradReader::prepare(const std::vector<std::size_t>& tensors) {
  const Plan& plan = context_.plan;
  if (plan.compressed && plan.mesh.replicate_size > 1) {
    throw InvalidInput(
        "p.grad can only be scaled or zeroed under a compressed optimizer with several workers, "
        "since their mean gradient is never formed. To clip, pass clip_norm= to shard(). In place "
        "of GradScaler, pass loss_scale='dynamic'. To look at gradients, call full_gradients()");
  }
  for (const Tie& tie : context_.ties) {
    if (!contains(tensors, tie.tensor)) continue;
    throw InvalidInput(concat(
        "the p.grad of '", context_.table[tie.tensor].name, "' can only be scaled or zeroed, ",
        "since other pipeline stages add to it at the step. To clip, pass clip_norm= to shard(). ",
        "To look at gradients, call full_gradients()"));
  }
  const CurrentCall call(name_of(Call::kRead));
  grads_.errors().guarded([&] { grads_.flush(); });
  if (!grads_.has_sums() && !grads_.last_step_scale()) throw InvalidInput("there is no gradient");
}

void GradReader::ask(const Read& read) {
  if (context_.plan.compressed && !grads_.has_sums()) {
    throw InvalidInput("a compressed optimizer's step overwrites p.grad; read it before the step");
  }
  const bool is_alone = !context_.coordinator.ask(read);
  if (is_alone && grads_.is_unsynced() && context_.plan.may_accumulate_locally()) {
    throw InvalidInput(
        "after a pass under no_sync(), p.grad must be read on every rank: the others send their "
        "gradients only with their later passes added");
  }
}

double GradReader::mean_factor() const {
  return grads_.last_step_scale().value_or(1 / (context_.plan.mesh.data_size() * guard_.scale()));
}

NormTerm GradReader::term_of(std::size_t tensor, float order) const {
  const GradEdit& edit = grads_.edits()[tensor];
  return {edit.bounds, static_cast<float>(edit.factor * mean_factor()), order};
}

TensorView GradReader::replaced_sum(std::size_t tensor) const {
  const GradEdit& edit = grads_.edits()[tensor];
  if (!edit.is_zero) return edit.values;
  return context_.backend->allocate(DType::kFloat32, context_.table[tensor].weight.size);
}

std::optional<double> GradReader::known_norm(std::size_t tensor, float order) const {
  const GradEdit& edit = grads_.edits()[tensor];
  const NormTerm term = term_of(tensor, order);
  if (edit.replaces_sum())
    return measure(*single_rank(), {{0, 0, replaced_sum(tensor)}}, {term})[0];

  const Reducer::Known& known = sums_.known();
  if (order == 2 && !edit.clamps()) {
    if (!known.squares) return std::nullopt;
    return std::sqrt((*known.squares)[tensor].value()) * std::abs(edit.factor * mean_factor());
  }
  // Bits are compared, since the factor may be NaN.
  const auto bits = std::bit_cast<std::array<std::uint32_t, 4>, NormTerm>;
  if (known.norms.empty() || bits(known.norms[tensor].first) != bits(term)) return std::nullopt;
  return known.norms[tensor].second;
}

std::vector<double> GradReader::norms(const std::vector<std::size_t>& tensors, float order) {
  if (std::isnan(order)) throw InvalidInput("the order of a norm cannot be NaN");
  prepare(tensors);
  return mapped(tensors, [&](std::size_t tensor) {
    const bool is_plain = order == 2 && !grads_.edits()[tensor].clamps();
    // The norms that come may be for another rank's edits.
    while (true) {
      if (const std::optional<double> norm = known_norm(tensor, order)) return *norm;
      ask({.kind = is_plain ? Read::Kind::kSquares : Read::Kind::kNorms, .order = order});
    }
  });
}

std::vector<double> GradReader::measure(Communicator& ranks,
                                        const std::vector<Reducer::Piece>& pieces,
                                        const std::vector<NormTerm>& terms) const {
  const std::vector<NormPart> parts = mapped(pieces, [&](const Reducer::Piece& piece) {
    return NormPart{piece.values, terms[piece.tensor]};
  });
  const auto by_tensor = [&]<class Result>(const std::vector<Result>& found) {
    std::vector<Result> totals(terms.size());
    for (std::size_t i = 0; i < found.size(); ++i) combine(totals[pieces[i].tensor], found[i]);
    return totals;
  };
  const NormTerm& first = terms.front();
  if (std::isinf(first.order)) {
    std::vector<std::uint32_t> keys = by_tensor(context_.backend->largest_keys(parts));
    const std::vector<std::uint32_t> all = gather_lists(ranks, keys);
    for (std::size_t i = 0; i < all.size(); ++i) combine(keys[i % keys.size()], all[i]);
    return mapped(keys, [&](std::uint32_t key) -> double { return first.magnitude_of(key); });
  }
  const double root = first.order == 0 ? 1 : 1.0 / first.order;
  return mapped(sum_values(ranks, by_tensor(context_.backend->sum_terms(parts))),
                [&](const ExactSum& sum) { return std::pow(sum.value(), root); });
}

void GradReader::serve_squares() {
  sums_.complete_in_pp_stage(/*across_replicas=*/true);
  sums_.all_squares();
}

void GradReader::serve_norms(float order, int asker) {
  sums_.complete_in_pp_stage(/*across_replicas=*/true);
  std::vector<NormTerm> terms(context_.table.size());
  for (std::size_t tensor = 0; tensor < terms.size(); ++tensor) {
    terms[tensor] = term_of(tensor, order);
  }
  Communicator& ranks = *context_.dp_group;
  terms = exchange_values(std::move(terms),
                          [&](const TensorView& bytes) { return ranks.broadcast(bytes, asker); });
  const std::vector<double> norms = measure(ranks, sums_.pieces(true), terms);
  std::size_t tensor = 0;
  sums_.known().norms =
      mapped(norms, [&](double norm) { return std::pair(terms[tensor++], norm); });
}

TensorView GradReader::serve_gradient(std::size_t tensor) {
  sums_.complete_in_pp_stage(/*across_replicas=*/true);
  TensorView full = context_.backend->allocate(DType::kFloat32, context_.table[tensor].weight.size);
  context_.backend->copy(mapped(sums_.pieces_of(tensor), [&](const Reducer::Piece& piece) {
    return Copy{full.slice(piece.begin, piece.values.size), piece.values};
  }));
  context_.complete(tensor, full, kDp);
  return context_.join_slices(tensor, full);
}

TensorView GradReader::gather(std::size_t tensor) {
  prepare({tensor});
  Backend& backend = *context_.backend;
  if (grads_.edits()[tensor].replaces_sum()) {
    gathered_ = backend.allocate(DType::kFloat32, context_.table.whole_size(tensor));
    backend.copy_one(gathered_, grads_.edits()[tensor].values);
  } else {
    ask({.kind = Read::Kind::kGradient, .tensor = tensor});
  }
  TensorView full = std::exchange(gathered_, {});
  const NormTerm term = term_of(tensor, 2);
  if (grads_.edits()[tensor].clamps()) backend.clamp(std::array{Clamp{full, term.bounds}});
  if (term.factor != 1) backend.scale({&full, 1}, term.factor);
  return full;
}

void GradReader::clamp(std::size_t tensor, double low, double high) {
  prepare({tensor});
  grads_.edits().clamp(tensor, low / mean_factor(), high / mean_factor());
}

void GradReader::overwrite(std::size_t tensor, TensorView values) {
  prepare({tensor});
  const Parameter& p = context_.table.at(tensor);
  if (values.dtype != DType::kFloat32 || values.size != context_.table.whole_size(tensor)) {
    throw InvalidInput(concat("the p.grad of '", p.name, "' cannot change its size"));
  }
  if (grads_.has_sums()) grads_.add_zero(tensor);
  const std::uint64_t fingerprint = digest_of(*context_.backend, values);
  grads_.edits().replace(tensor, {.values = std::move(values),
                                  .factor = static_cast<float>(1 / mean_factor()),
                                  .fingerprint = fingerprint});
}

}  // namespace shardwise
