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
  while (sums_.size() < space_.table.buckets().size()) {
    const std::int64_t size = space_.table.slice(sums_.size()).size;
    sums_.push_back({space_.backend->allocate_state(DType::kFloat32, size)});
  }
}

Communicator& Reducer::round_ranks() const {
  return space_.plan.rounds_cross_groups() ? *space_.replicas : *space_.shard_group;
}

const TensorView& Reducer::slice(std::size_t bucket) const {
  if (!sums_[bucket].kept.empty()) throw std::logic_error("these gradients were never summed");
  return sums_[bucket].values;
}

TensorView Reducer::part(std::size_t bucket) const {
  const std::int64_t size = slice(bucket).size / space_.plan.mesh.groups();
  return slice(bucket).slice(size * space_.plan.mesh.group(), size);
}

bool Reducer::can_keep() const {
  const Plan& plan = space_.plan;
  return plan.mesh.ranks == 1 && plan.placement.device == Device::kCpu && !plan.compressed &&
         space_.ties.empty();
}

bool Reducer::try_to_keep(std::size_t bucket, std::span<const TensorView> gradients,
                          const std::vector<bool>& given) {
  BucketSum& sum = sums_[bucket];
  if (!can_keep() || sum.started || sum.ever_summed) return false;
  const std::span<const Segment> segments = space_.table.slice_segments(bucket);
  const auto is_given = [&](const Segment& s) {
    return given[s.tensor] && gradients[s.tensor].data != nullptr;
  };
  if (!std::ranges::all_of(segments, is_given)) return false;
  for (const Segment& s : segments) sum.kept[s.tensor] = gradients[s.tensor];
  sum.started = true;
  return true;
}

void Reducer::sum_kept(std::size_t bucket) {
  BucketSum& sum = sums_[bucket];
  sum.ever_summed = true;
  if (sum.kept.empty()) return;
  std::vector<Sum> sums;
  for (const Segment& s : space_.table.slice_segments(bucket)) {
    sums.push_back({place_of(sum.values, s), {sum_of(bucket, s)}, true});
  }
  space_.backend->add(sums);
  sum.kept.clear();
}

TensorView Reducer::sum_of(std::size_t bucket, const Segment& segment) const {
  const BucketSum& sum = sums_[bucket];
  return sum.kept.empty() ? place_of(sum.values, segment)
                          : elements_of(sum.kept.at(segment.tensor), segment);
}

void Reducer::reduce(std::size_t bucket, DType wire, std::span<const TensorView> gradients,
                     const std::vector<bool>& given) {
  unspread();
  if (try_to_keep(bucket, gradients, given)) return;
  sum_kept(bucket);
  const TensorView total = space_.plan.rounds_cross_groups() ? part(bucket) : slice(bucket);
  const bool restart = !std::exchange(sums_[bucket].started, true);
  if (space_.plan.ordered || round_ranks().size() == 1) {
    reduce_ordered(bucket, wire, gradients, total, restart);
  } else {
    reduce_native(bucket, gradients, total, restart);
  }
}

void Reducer::reduce_ordered(std::size_t bucket, DType wire, std::span<const TensorView> gradients,
                             const TensorView& total, bool restart) {
  Communicator& ranks = round_ranks();
  const int me = ranks.rank();
  const Bucket& layout = space_.table.buckets()[bucket];
  const Range mine = layout.share(me, ranks.size());

  // This rank's own share stays out of the message, and is added from where it lies.
  const TensorView incoming = space_.staging.take(wire, layout.size - mine.size);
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
  if (ranks.size() == 1) return space_.backend->add(sums);

  const TensorView outgoing = space_.staging.take(wire, incoming.size);
  const Range after{mine.begin + mine.size, outgoing.size - mine.begin};
  std::vector<Copy> copies;
  pack(layout, {0, mine.begin}, gradients, outgoing, copies);
  pack(layout, after, gradients, outgoing.slice(mine.begin, after.size), copies);
  space_.backend->copy(copies);

  std::vector<std::int64_t> counts(ranks.size(), mine.size);
  counts[me] = 0;
  window_.push(ranks.all_to_all(outgoing, counts, incoming, counts),
               [this, sums = std::move(sums)] { space_.backend->add(sums); });
}

void Reducer::reduce_native(std::size_t bucket, std::span<const TensorView> gradients,
                            const TensorView& total, bool restart) {
  Communicator& ranks = round_ranks();
  const Bucket& layout = space_.table.buckets()[bucket];
  const TensorView outgoing = space_.staging.take(DType::kFloat32, layout.size);
  std::vector<Copy> copies;
  pack(layout, {0, layout.size}, gradients, outgoing, copies);
  space_.backend->copy(copies);

  const TensorView incoming = space_.staging.take(DType::kFloat32, total.size);
  std::vector<Sum> sums;
  for (const Segment& segment : layout.segments_in(layout.share(ranks.rank(), ranks.size()))) {
    sums.push_back({place_of(total, segment), {place_of(incoming, segment)}, restart});
  }
  window_.push(ranks.reduce_scatter(outgoing, incoming),
               [this, sums = std::move(sums)] { space_.backend->add(sums); });
}

void Reducer::finish_round() {
  window_.drain();
  space_.backend->finish();
}

void Reducer::settle(bool across_groups) {
  unspread();
  const Plan& plan = space_.plan;
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
    if (!std::exchange(sums_[bucket].started, true)) {
      space_.backend->copy(std::array{Copy{slice(bucket), {}}});
    } else if (across_groups && !plan.rounds_cross_groups() && plan.mesh.groups() > 1) {
      add_across_groups(bucket);
    }
  }
  window_.drain();
  add_across_stages();
}

void Reducer::add_across_stages() {
  for (const Tie& tie : space_.ties) {
    ties_added_ = true;
    Communicator& holders = *tie.holders;
    for (const std::size_t bucket : space_.table.buckets_of(tie.tensor)) {
      Sum sum{part(bucket), {}, true};
      const std::int64_t size = sum.total.size;
      const TensorView all =
          space_.staging.take_beside_state(DType::kFloat32, size * holders.size());
      for (int i = 0; i < holders.size(); ++i) sum.terms.push_back(all.slice(i * size, size));
      space_.backend->copy(std::array{Copy{sum.terms[holders.rank()], sum.total}});
      window_.push(holders.all_gather(all), [this, sum = std::move(sum)] {
        space_.backend->add({&sum, 1});
      });
    }
  }
  window_.drain();
}

bool Reducer::counts_in_another_stage(std::size_t bucket) const {
  return space_.is_later_copy(space_.table.buckets()[bucket].segments.front().tensor);
}

void Reducer::add_across_groups(std::size_t bucket) {
  Communicator& replicas = *space_.replicas;
  Sum sum{part(bucket), {}, true};
  const std::int64_t size = sum.total.size;
  const int terms = space_.plan.ordered ? replicas.size() : 1;
  const TensorView incoming = space_.staging.take_beside_state(DType::kFloat32, size * terms);
  for (int term = 0; term < terms; ++term) sum.terms.push_back(incoming.slice(term * size, size));

  const std::vector<std::int64_t> counts(replicas.size(), size);
  window_.push(space_.plan.ordered ? replicas.all_to_all(slice(bucket), counts, incoming, counts)
                                   : replicas.reduce_scatter(slice(bucket), incoming),
               [this, bucket, sum = std::move(sum)] {
                 space_.backend->add({&sum, 1});
                 clear_other_parts(bucket);
               });
}

// They count on their owners, and must not count again here.
void Reducer::clear_other_parts(std::size_t bucket) {
  const TensorView& all = slice(bucket);
  const std::int64_t size = part(bucket).size;
  const std::int64_t begin = size * space_.plan.mesh.group();
  space_.backend->copy(std::array{Copy{all.slice(0, begin), {}},
                                  Copy{all.slice(begin + size, all.size - begin - size), {}}});
}

ExactSum Reducer::sum_squares(bool across_groups) const {
  const TensorTable& table = space_.table;
  std::vector<TensorView> views;
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
    if (counts_in_another_stage(bucket)) continue;
    const Range range = across_groups ? table.part(bucket) : table.slice(bucket);
    for (Segment s : table.buckets()[bucket].segments_in(range)) {
      s.offset += range.begin - table.slice(bucket).begin;
      views.push_back(sum_of(bucket, s));
    }
  }
  return space_.backend->sum_squares(views);
}

void Reducer::spread() {
  if (space_.replicas->size() == 1) return;
  spread_ = true;
  for (const BucketSum& sum : sums_) window_.push(space_.replicas->all_gather(sum.values));
  window_.drain();
}

void Reducer::gather(const std::vector<TensorView>& wholes, float scale) const {
  std::vector<Copy> copies;
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
    for (const Segment& s : space_.table.slice_segments(bucket)) {
      if (wholes[s.tensor].data == nullptr) continue;
      copies.push_back({elements_of(wholes[s.tensor], s), sum_of(bucket, s)});
    }
  }
  space_.backend->copy(copies);
  Publisher(space_, wholes).publish_all();
  space_.backend->scale(wholes, scale);
}

// For gradients that were looked at, and then added to.
void Reducer::unspread() {
  if (std::exchange(ties_added_, false)) {
    for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
      if (counts_in_another_stage(bucket))
        space_.backend->copy(std::array{Copy{slice(bucket), {}}});
    }
  }
  if (!std::exchange(spread_, false)) return;
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) clear_other_parts(bucket);
}

void Reducer::preserving_groups(const std::function<void()>& look) {
  if (!space_.plan.compressed) return look();  // Only the groups' total matters.
  settle(/*across_groups=*/false);
  std::vector<Copy> backups;
  for (const BucketSum& sum : sums_) {
    backups.push_back(
        {space_.backend->allocate_state(DType::kFloat32, sum.values.size), sum.values});
  }
  space_.backend->copy(backups);
  look();
  space_.backend->copy(reversed(backups));
  spread_ = false;
}

void Reducer::sum_all_kept() {
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) sum_kept(bucket);
}

void Reducer::rescale(std::span<const float> factors) {
  sum_all_kept();
  std::vector<Copy> cleared;
  std::map<float, std::vector<TensorView>> scaled;
  for (std::size_t bucket = 0; bucket < sums_.size(); ++bucket) {
    for (const Segment& segment : space_.table.slice_segments(bucket)) {
      const float factor = factors[segment.tensor];
      if (factor == 0) {
        cleared.push_back({place_of(slice(bucket), segment), {}});
      } else if (factor != 1) {
        scaled[factor].push_back(place_of(slice(bucket), segment));
      }
    }
  }
  space_.backend->copy(cleared);
  for (const auto& [factor, views] : scaled) space_.backend->scale(views, factor);
}

void Reducer::clear() {
  spread_ = ties_added_ = false;
  for (BucketSum& sum : sums_) {
    sum.started = false;
    sum.kept.clear();
  }
}

std::int64_t Reducer::bytes() const {
  std::int64_t total = 0;
  for (const BucketSum& sum : sums_) total += sum.values.bytes();
  return total;
}

}  // namespace shardwise
