#include "engine/grads/reducer.h"

#include <array>
#include <utility>

#include "backend/device_array.h"
#include "engine/grads/gradient_exchange.h"
#include "engine/grads/quantized_allreduce.h"
#include "util/profiler.h"

namespace shardwise {

void Reducer::grow() {
  const TensorTable& table = context_.table;
  if (sums_.size() < table.buckets().size()) errors_.grow();
  for (std::size_t bucket = sums_.size(); bucket < table.buckets().size(); ++bucket) {
    sums_.emplace_back(context_.backend->allocate_state(DType::kFloat32, table.shard(bucket).size),
                       table.shard_segments(bucket));
    is_complete_ = false;
  }
  known_ = {};
}

TensorView Reducer::subshard(std::size_t bucket) const {
  const auto [begin, size] = context_.table.subshard(bucket);
  return shard(bucket).slice(begin - context_.table.shard(bucket).begin, size);
}

bool Reducer::can_alias() const {
  const Plan& plan = context_.plan;
  return plan.mesh.dp_size() == 1 && plan.placement.device == Device::kCpu && !plan.compressed &&
         context_.ties.empty() && !plan.defers_update();
}

void Reducer::reduce(std::size_t bucket, DType wire, std::span<const Gradient> gradients) {
  const ProfilerRange range("reduce");
  is_complete_ = false;
  prepare_to_write();
  known_ = {};
  BucketSum& sum = sums_[bucket];
  if (can_alias() && sum.try_to_alias(gradients)) return;
  sum.stop_aliasing(*context_.backend);

  const Bucket& layout = context_.table.buckets()[bucket];
  const bool crosses = context_.plan.rounds_cross_replicas();
  const HolderGroups& groups = context_.groups_of(layout);
  Communicator& ranks = crosses ? *groups.replicate : *groups.shard;
  const Sum target{crosses ? subshard(bucket) : shard(bucket), {}, sum.start()};
  if (context_.plan.ordered || ranks.size() == 1) {
    reduce_ordered(ranks, layout, wire, gradients, target);
  } else {
    reduce_native(ranks, layout, gradients, target);
  }
}

void Reducer::reduce_ordered(Communicator& ranks, const Bucket& layout, DType wire,
                             std::span<const Gradient> gradients, const Sum& target) {
  IncomingGradients incoming = exchange_gradients(context_, ranks, layout, wire, gradients);
  std::vector<Sum> sums;
  for (const Segment& segment : layout.segments_in(layout.share(ranks.rank(), ranks.size()))) {
    Sum sum{place_of(target.total, segment), {}, target.restart};
    for (int rank = 0; rank < ranks.size(); ++rank) {
      if (rank != ranks.rank()) {
        sum.terms.push_back(incoming.terms[rank][sums.size()]);
      } else if (const TensorView& own = gradients[segment.tensor].view; own.data != nullptr) {
        // This rank's own share stays out of the message, and is added from where it lies.
        sum.terms.push_back(elements_of(own, segment));
      }
    }
    sums.push_back(std::move(sum));
  }
  if (ranks.size() == 1) return context_.backend->add(sums);
  window_.push(std::move(incoming.transfer),
               [this, sums = std::move(sums)] { context_.backend->add(sums); });
}

void Reducer::reduce_native(Communicator& ranks, const Bucket& layout,
                            std::span<const Gradient> gradients, const Sum& target) {
  const TensorView outgoing = context_.buffers.take(DType::kFloat32, layout.size);
  context_.backend->copy(packing(layout, {0, layout.size}, gradients, outgoing));

  const TensorView incoming = context_.buffers.take(DType::kFloat32, target.total.size);
  std::vector<Sum> sums;
  for (const Segment& s : layout.segments_in(layout.share(ranks.rank(), ranks.size()))) {
    sums.push_back({place_of(target.total, s), {place_of(incoming, s)}, target.restart});
  }
  window_.push(ranks.reduce_scatter(outgoing, incoming),
               [this, sums = std::move(sums)] { context_.backend->add(sums); });
}

void Reducer::finish_round() {
  const ProfilerRange range("reduce");
  window_.drain();
  context_.backend->finish();
}

void Reducer::complete(bool across_replicas) {
  complete_in_pp_stage(across_replicas);
  add_across_pp_stages();
}

void Reducer::complete_in_pp_stage(bool across_replicas) {
  prepare_to_write();
  if (std::exchange(is_complete_, across_replicas)) return;
  const Plan& plan = context_.plan;
  const bool adds = across_replicas && !plan.rounds_cross_replicas() && !plan.quantizes_exchange();
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
    if (sums_[bucket].start()) context_.backend->zero(shard(bucket));
    if (adds && replicas_of(bucket).size() > 1) add_across_replicas(bucket);
  }
  window_.drain();
  if (!holds_rounded_sums()) return;
  quantized_allreduce(context_, mapped(sums_, &BucketSum::values), errors_);
  has_replicas_sums_ = true;
}

void Reducer::add_across_pp_stages() {
  for (const Tie& tie : context_.ties) {
    has_ties_sums_ = true;
    known_ = {};
    Communicator& holders = *tie.holders;
    for (const std::size_t bucket : context_.table.buckets_of(tie.tensor)) {
      Sum sum{holds_rounded_sums() ? shard(bucket) : subshard(bucket), {}, true};
      const std::int64_t size = sum.total.size;
      const TensorView all = context_.buffers.take_as_state(DType::kFloat32, size * holders.size());
      for (int i = 0; i < holders.size(); ++i) sum.terms.push_back(all.slice(i * size, size));
      context_.backend->copy_one(sum.terms[holders.rank()], sum.total);
      window_.push(holders.all_gather(all), [this, sum = std::move(sum)] {
        context_.backend->add({&sum, 1});
      });
    }
  }
  window_.drain();
}

bool Reducer::counts_in_another_pp_stage(std::size_t bucket) const {
  return context_.is_tied_duplicate(context_.table.buckets()[bucket].segments.front().tensor);
}

void Reducer::add_across_replicas(std::size_t bucket) {
  Communicator& replicas = replicas_of(bucket);
  Sum sum{subshard(bucket), {}, true};
  const std::int64_t size = sum.total.size;
  const int terms = context_.plan.ordered ? replicas.size() : 1;
  const TensorView incoming = context_.buffers.take_as_state(DType::kFloat32, size * terms);
  for (int term = 0; term < terms; ++term) sum.terms.push_back(incoming.slice(term * size, size));

  const std::vector<std::int64_t> counts(replicas.size(), size);
  window_.push(context_.plan.ordered ? replicas.all_to_all(shard(bucket), counts, incoming, counts)
                                     : replicas.reduce_scatter(shard(bucket), incoming),
               [this, bucket, sum = std::move(sum)] {
                 context_.backend->add({&sum, 1});
                 clear_other_subshards(bucket);
               });
}

// Other replicas own these subshards, so they must not be counted here too.
void Reducer::clear_other_subshards(std::size_t bucket) {
  const TensorView& all = shard(bucket);
  const std::int64_t size = subshard(bucket).size;
  const std::int64_t begin = size * replicas_of(bucket).rank();
  context_.backend->copy(std::array{Copy{all.slice(0, begin), {}},
                                    Copy{all.slice(begin + size, all.size - begin - size), {}}});
}

void Reducer::add_pieces(std::size_t bucket, Range range, std::vector<Piece>& pieces) const {
  for (Segment s : context_.table.buckets()[bucket].segments_in(range)) {
    s.offset += range.begin - context_.table.shard(bucket).begin;
    pieces.push_back({s.tensor, s.begin, sum_of(bucket, s)});
  }
}

std::vector<Reducer::Piece> Reducer::pieces(bool across_replicas) const {
  const TensorTable& table = context_.table;
  std::vector<Piece> all;
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
    if (counts_in_another_pp_stage(bucket)) continue;
    add_pieces(bucket, across_replicas ? table.subshard(bucket) : table.shard(bucket), all);
  }
  return all;
}

std::vector<Reducer::Piece> Reducer::pieces_of(std::size_t tensor) const {
  std::vector<Piece> all;
  for (const std::size_t bucket : context_.table.buckets_of(tensor)) {
    add_pieces(bucket, context_.table.subshard(bucket), all);
  }
  std::erase_if(all, [&](const Piece& piece) { return piece.tensor != tensor; });
  return all;
}

std::vector<ExactSum> Reducer::own_squares(bool across_replicas) const {
  const std::vector<Piece> own = pieces(across_replicas);
  const std::vector<ExactSum> found = context_.backend->squares(mapped(own, &Piece::values));
  std::vector<ExactSum> squares(context_.table.size());
  for (std::size_t i = 0; i < own.size(); ++i) squares[own[i].tensor] += found[i];
  return squares;
}

const std::vector<ExactSum>& Reducer::all_squares() {
  if (known_.squares) return *known_.squares;
  // The ranks add these up where they lie, so that the host waits for a GPU only once.
  const DeviceArray<ExactSum> squares(*context_.backend, context_.table.size());
  context_.backend->add_squares(mapped(pieces(/*across_replicas=*/true), [&](const Piece& piece) {
    return SquaresInto{piece.values, squares.at(piece.tensor)};
  }));
  context_.dp_group->sum_integers(squares.bytes())->wait();
  std::vector<ExactSum> found = squares.read();
  context_.dp_group->require_intact();
  return known_.squares.emplace(std::move(found));
}

void Reducer::all_gather_replicas() {
  if (context_.replicate_group->size() == 1 || holds_rounded_sums()) return;
  has_replicas_sums_ = true;
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
    window_.push(replicas_of(bucket).all_gather(shard(bucket)));
  }
  window_.drain();
}

void Reducer::gather(const std::vector<TensorView>& full, float scale) const {
  std::vector<Copy> copies;
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
    for (const Segment& s : context_.table.shard_segments(bucket)) {
      if (full[s.tensor].data == nullptr) continue;
      copies.push_back({elements_of(full[s.tensor], s), sum_of(bucket, s)});
    }
  }
  context_.backend->copy(copies);
  context_.all_gather(full);
  context_.backend->scale(full, scale);
}

void Reducer::prepare_to_write() {
  context_.pending_weights.update_all();
  // Reading the gradient copied it to other ranks. Before more is added to it, each element must be
  // left on one rank only.
  if (std::exchange(has_ties_sums_, false)) {
    for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
      if (counts_in_another_pp_stage(bucket)) context_.backend->zero(shard(bucket));
    }
  }
  if (holds_rounded_sums() || !std::exchange(has_replicas_sums_, false)) return;
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) clear_other_subshards(bucket);
}

void Reducer::gather_mean(const std::vector<TensorView>& full, float scale) {
  std::vector<Copy> backups;
  if (context_.plan.compressed) {
    complete(/*across_replicas=*/false);
    backups = mapped(sums_, [&](const BucketSum& sum) {
      return Copy{sum.values(), context_.backend->clone_as_state(sum.values())};
    });
  }
  complete(/*across_replicas=*/true);
  all_gather_replicas();
  gather(full, scale);
  if (!context_.plan.compressed) return;
  context_.backend->copy(backups);
  errors_.drop_pending();
  has_replicas_sums_ = is_complete_ = false;
}

void Reducer::stop_aliasing() {
  for (BucketSum& sum : sums_) sum.stop_aliasing(*context_.backend);
}

void Reducer::apply(std::span<const GradEdit> edits) {
  stop_aliasing();
  prepare_to_write();
  known_ = {};
  std::vector<Copy> cleared;
  std::map<float, std::vector<TensorView>> scaled;
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
    for (const Segment& segment : context_.table.shard_segments(bucket)) {
      const GradEdit& edit = edits[segment.tensor];
      if (edit.replaces_sum()) cleared.push_back({sum_of(bucket, segment), {}});
      if (edit.factor != 1) scaled[edit.factor].push_back(sum_of(bucket, segment));
    }
  }
  // The errors of a gradient that is thrown away must go with it.
  for (const std::size_t tensor : where(edits, std::mem_fn(&GradEdit::is_zero))) {
    errors_.drop_pending(tensor);
  }
  // Until the replicas share the sums, only one may hold an element, or it would count twice.
  std::vector<Copy> written;
  std::vector<Clamp> clamped;
  for (const Piece& piece : pieces(/*across_replicas=*/!holds_rounded_sums())) {
    const GradEdit& edit = edits[piece.tensor];
    if (edit.clamps()) clamped.push_back({piece.values, edit.bounds});
    if (edit.values.data == nullptr) continue;
    extend(written,
           context_.copies_from_whole(piece.tensor, edit.values, piece.begin, piece.values));
  }
  context_.backend->copy(cleared);
  context_.backend->copy(written);
  context_.backend->clamp(clamped);
  for (const auto& [factor, views] : scaled) context_.backend->scale(views, factor);
}

void Reducer::clear() {
  known_ = {};
  has_replicas_sums_ = has_ties_sums_ = is_complete_ = false;
  for (BucketSum& sum : sums_) sum.clear();
  errors_.drop_pending();
}

}  // namespace shardwise
