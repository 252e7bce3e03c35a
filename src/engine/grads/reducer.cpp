#include "engine/grads/reducer.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "engine/context/bucket_all_gather.h"

namespace shardwise {
namespace {

void pack(const Bucket& bucket, Range range, std::span<const TensorView> gradients,
          const TensorView& into, std::vector<Copy>& copies) {
  for (const Segment& segment : bucket.segments_in(range)) {
    copies.push_back({place_of(into, segment), elements_of(gradients[segment.tensor], segment)});
  }
}

}  // namespace

void Reducer::grow() {
  while (sums_.size() < context_.table.buckets().size()) {
    const std::int64_t size = context_.table.shard(sums_.size()).size;
    sums_.push_back({context_.backend->allocate_state(DType::kFloat32, size)});
  }
}

Communicator& Reducer::round_ranks() const {
  return context_.plan.rounds_cross_replicas() ? *context_.replicate_group : *context_.shard_group;
}

const TensorView& Reducer::shard(std::size_t bucket) const {
  if (!sums_[bucket].aliased.empty()) throw std::logic_error("these gradients were never summed");
  return sums_[bucket].values;
}

TensorView Reducer::subshard(std::size_t bucket) const {
  const std::int64_t size = shard(bucket).size / context_.plan.mesh.replicate_size;
  return shard(bucket).slice(size * context_.plan.mesh.replicate_rank(), size);
}

bool Reducer::can_keep() const {
  const Plan& plan = context_.plan;
  return plan.mesh.dp_size() == 1 && plan.placement.device == Device::kCpu && !plan.compressed &&
         context_.ties.empty();
}

bool Reducer::try_to_keep(std::size_t bucket, std::span<const TensorView> gradients,
                          const std::vector<bool>& exclusive) {
  BucketSum& sum = sums_[bucket];
  if (!can_keep() || sum.started || sum.ever_summed) return false;
  const std::span<const Segment> segments = context_.table.shard_segments(bucket);
  const auto is_exclusive = [&](const Segment& s) {
    return exclusive[s.tensor] && gradients[s.tensor].data != nullptr;
  };
  if (!std::ranges::all_of(segments, is_exclusive)) return false;
  for (const Segment& s : segments) sum.aliased[s.tensor] = gradients[s.tensor];
  sum.started = true;
  return true;
}

void Reducer::sum_kept(std::size_t bucket) {
  BucketSum& sum = sums_[bucket];
  sum.ever_summed = true;
  if (sum.aliased.empty()) return;
  std::vector<Sum> sums;
  for (const Segment& s : context_.table.shard_segments(bucket)) {
    sums.push_back({place_of(sum.values, s), {sum_of(bucket, s)}, true});
  }
  context_.backend->add(sums);
  sum.aliased.clear();
}

TensorView Reducer::sum_of(std::size_t bucket, const Segment& segment) const {
  const BucketSum& sum = sums_[bucket];
  return sum.aliased.empty() ? place_of(sum.values, segment)
                          : elements_of(sum.aliased.at(segment.tensor), segment);
}

void Reducer::reduce(std::size_t bucket, DType wire, std::span<const TensorView> gradients,
                     const std::vector<bool>& exclusive) {
  undo_all_gather();
  if (try_to_keep(bucket, gradients, exclusive)) return;
  sum_kept(bucket);
  const TensorView total = context_.plan.rounds_cross_replicas() ? subshard(bucket) : shard(bucket);
  const bool restart = !std::exchange(sums_[bucket].started, true);
  if (context_.plan.ordered || round_ranks().size() == 1) {
    reduce_ordered(bucket, wire, gradients, total, restart);
  } else {
    reduce_native(bucket, gradients, total, restart);
  }
}

void Reducer::reduce_ordered(std::size_t bucket, DType wire, std::span<const TensorView> gradients,
                             const TensorView& total, bool restart) {
  Communicator& ranks = round_ranks();
  const int me = ranks.rank();
  const Bucket& layout = context_.table.buckets()[bucket];
  const Range mine = layout.share(me, ranks.size());

  // This rank's own share stays out of the message, and is added from where it lies.
  const TensorView incoming = context_.buffers.take(wire, layout.size - mine.size);
  std::vector<Sum> sums;
  for (const Segment& segment : layout.segments_in(mine)) {
    Sum& sum = sums.emplace_back(Sum{place_of(total, segment), {}, restart});
    for (int rank = 0; rank < ranks.size(); ++rank) {
      if (rank != me) {
        const std::int64_t run = (rank < me ? rank : rank - 1) * mine.size;
        sum.terms.push_back(incoming.slice(run + segment.offset, segment.size()));
      } else if (gradients[segment.tensor].data != nullptr) {
        sum.terms.push_back(elements_of(gradients[segment.tensor], segment));
      }
    }
  }
  if (ranks.size() == 1) return context_.backend->add(sums);

  const TensorView outgoing = context_.buffers.take(wire, incoming.size);
  const Range after{mine.begin + mine.size, outgoing.size - mine.begin};
  std::vector<Copy> copies;
  pack(layout, {0, mine.begin}, gradients, outgoing, copies);
  pack(layout, after, gradients, outgoing.slice(mine.begin, after.size), copies);
  context_.backend->copy(copies);

  std::vector<std::int64_t> counts(ranks.size(), mine.size);
  counts[me] = 0;
  window_.push(ranks.all_to_all(outgoing, counts, incoming, counts),
               [this, sums = std::move(sums)] { context_.backend->add(sums); });
}

void Reducer::reduce_native(std::size_t bucket, std::span<const TensorView> gradients,
                            const TensorView& total, bool restart) {
  Communicator& ranks = round_ranks();
  const Bucket& layout = context_.table.buckets()[bucket];
  const TensorView outgoing = context_.buffers.take(DType::kFloat32, layout.size);
  std::vector<Copy> copies;
  pack(layout, {0, layout.size}, gradients, outgoing, copies);
  context_.backend->copy(copies);

  const TensorView incoming = context_.buffers.take(DType::kFloat32, total.size);
  std::vector<Sum> sums;
  for (const Segment& segment : layout.segments_in(layout.share(ranks.rank(), ranks.size()))) {
    sums.push_back({place_of(total, segment), {place_of(incoming, segment)}, restart});
  }
  window_.push(ranks.reduce_scatter(outgoing, incoming),
               [this, sums = std::move(sums)] { context_.backend->add(sums); });
}

void Reducer::finish_round() {
  window_.drain();
  context_.backend->finish();
}

void Reducer::reduce_across_replicas(bool across_replicas) {
  undo_all_gather();
  const Plan& plan = context_.plan;
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
    if (!std::exchange(sums_[bucket].started, true)) {
      context_.backend->copy(std::array{Copy{shard(bucket), {}}});
    } else if (across_replicas && !plan.rounds_cross_replicas() && plan.mesh.replicate_size > 1) {
      add_across_replicas(bucket);
    }
  }
  window_.drain();
  add_across_pp_stages();
}

void Reducer::add_across_pp_stages() {
  for (const Tie& tie : context_.ties) {
    ties_added_ = true;
    Communicator& holders = *tie.holders;
    for (const std::size_t bucket : context_.table.buckets_of(tie.tensor)) {
      Sum sum{subshard(bucket), {}, true};
      const std::int64_t size = sum.total.size;
      const TensorView all =
          context_.buffers.take_beside_state(DType::kFloat32, size * holders.size());
      for (int i = 0; i < holders.size(); ++i) sum.terms.push_back(all.slice(i * size, size));
      context_.backend->copy(std::array{Copy{sum.terms[holders.rank()], sum.total}});
      window_.push(holders.all_gather(all), [this, sum = std::move(sum)] {
        context_.backend->add({&sum, 1});
      });
    }
  }
  window_.drain();
}

bool Reducer::counts_in_another_pp_stage(std::size_t bucket) const {
  return context_.is_later_copy(context_.table.buckets()[bucket].segments.front().tensor);
}

void Reducer::add_across_replicas(std::size_t bucket) {
  Communicator& replicate_group = *context_.replicate_group;
  Sum sum{subshard(bucket), {}, true};
  const std::int64_t size = sum.total.size;
  const int terms = context_.plan.ordered ? replicate_group.size() : 1;
  const TensorView incoming = context_.buffers.take_beside_state(DType::kFloat32, size * terms);
  for (int term = 0; term < terms; ++term) sum.terms.push_back(incoming.slice(term * size, size));

  const std::vector<std::int64_t> counts(replicate_group.size(), size);
  window_.push(context_.plan.ordered ? replicate_group.all_to_all(shard(bucket), counts, incoming, counts)
                                   : replicate_group.reduce_scatter(shard(bucket), incoming),
               [this, bucket, sum = std::move(sum)] {
                 context_.backend->add({&sum, 1});
                 clear_other_subshards(bucket);
               });
}

// They count on their owners, and must not count again here.
void Reducer::clear_other_subshards(std::size_t bucket) {
  const TensorView& all = shard(bucket);
  const std::int64_t size = subshard(bucket).size;
  const std::int64_t begin = size * context_.plan.mesh.replicate_rank();
  context_.backend->copy(std::array{Copy{all.slice(0, begin), {}},
                                  Copy{all.slice(begin + size, all.size - begin - size), {}}});
}

ExactSum Reducer::sum_squares(bool across_replicas) const {
  const TensorTable& table = context_.table;
  std::vector<TensorView> views;
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
    if (counts_in_another_pp_stage(bucket)) continue;
    const Range range = across_replicas ? table.subshard(bucket) : table.shard(bucket);
    for (Segment s : table.buckets()[bucket].segments_in(range)) {
      s.offset += range.begin - table.shard(bucket).begin;
      views.push_back(sum_of(bucket, s));
    }
  }
  return context_.backend->sum_squares(views);
}

void Reducer::all_gather_replicas() {
  if (context_.replicate_group->size() == 1) return;
  gathered_ = true;
  for (const BucketSum& sum : sums_) window_.push(context_.replicate_group->all_gather(sum.values));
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
  BucketAllGather(context_, full).publish_all();
  context_.backend->scale(full, scale);
}

// For gradients that were looked at, and then added to.
void Reducer::undo_all_gather() {
  if (std::exchange(ties_added_, false)) {
    for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
      if (counts_in_another_pp_stage(bucket))
        context_.backend->copy(std::array{Copy{shard(bucket), {}}});
    }
  }
  if (!std::exchange(gathered_, false)) return;
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) clear_other_subshards(bucket);
}

void Reducer::preserving_replicas(const std::function<void()>& look) {
  if (!context_.plan.compressed) return look();  // Only the groups' total matters.
  reduce_across_replicas(/*across_replicas=*/false);
  std::vector<Copy> backups;
  for (const BucketSum& sum : sums_) {
    backups.push_back(
        {context_.backend->allocate_state(DType::kFloat32, sum.values.size), sum.values});
  }
  context_.backend->copy(backups);
  look();
  context_.backend->copy(reversed(backups));
  gathered_ = false;
}

void Reducer::sum_all_kept() {
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) sum_kept(bucket);
}

void Reducer::rescale(std::span<const float> factors) {
  sum_all_kept();
  std::vector<Copy> cleared;
  std::map<float, std::vector<TensorView>> scaled;
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
    for (const Segment& segment : context_.table.shard_segments(bucket)) {
      const float factor = factors[segment.tensor];
      if (factor == 0) {
        cleared.push_back({place_of(shard(bucket), segment), {}});
      } else if (factor != 1) {
        scaled[factor].push_back(place_of(shard(bucket), segment));
      }
    }
  }
  context_.backend->copy(cleared);
  for (const auto& [factor, views] : scaled) context_.backend->scale(views, factor);
}

void Reducer::clear() {
  gathered_ = ties_added_ = false;
  for (BucketSum& sum : sums_) {
    sum.started = false;
    sum.aliased.clear();
  }
}

std::int64_t Reducer::bytes() const {
  std::int64_t total = 0;
  for (const BucketSum& sum : sums_) total += sum.values.bytes();
  return total;
}

}  // namespace shardwise
