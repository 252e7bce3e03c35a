#include "layout/split.h"

#include <algorithm>

#include "shardwise/error.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

/// This bounds the work that a damaged checkpoint can ask for.
constexpr std::int64_t kMostChunks = 1 << 16;

/// As in torch.chunk, the last chunks may be short or empty.
Range chunk_of(Range all, std::int64_t index, std::int64_t count) {
  const std::int64_t size = (all.size + count - 1) / count;
  const std::int64_t begin = std::min(index * size, all.size);
  return {all.begin + begin, std::min(size, all.size - begin)};
}

/// Appends the entries of `indices` that are at these `positions` in it.
void take_indices(const std::vector<Range>& indices, Range positions, std::vector<Range>& into) {
  std::int64_t seen = 0;
  for (const Range run : indices) {
    const std::int64_t first = std::max<std::int64_t>(positions.begin - seen, 0);
    const std::int64_t end = std::min(positions.begin + positions.size - seen, run.size);
    if (first < end) into.push_back({run.begin + first, end - first});
    seen += run.size;
  }
}

}  // namespace

void Split::check() const {
  std::int64_t chunks = 1;
  for (const SplitAxis& axis : axes) {
    if (axis.dim < 0 || axis.dim >= std::ssize(shape)) {
      throw InvalidInput(concat("has shape ", shape_text(shape), ", so it cannot be split along ",
                                "dimension ", axis.dim));
    }
    for (const int factor : {axis.size, axis.split_factor}) {
      chunks *= factor;
      if (factor >= 1 && chunks <= kMostChunks) continue;
      throw InvalidInput(concat("must be split into 1 to ", kMostChunks, " chunks"));
    }
  }
}

std::string Split::text() const {
  const auto axis_text = [](const SplitAxis& axis) {
    return concat(
        axis.size, " ways along dimension ", axis.dim,
        axis.split_factor > 1 ? concat(", in each of ", axis.split_factor, " parts") : "");
  };
  return concat(shape_text(shape), " split ", join(mapped(axes, axis_text), " and "));
}

std::vector<Slice> Slice::all_of(const Split& split) {
  int count = 1;
  for (const SplitAxis& axis : split.axes) count *= axis.size;
  std::vector<Slice> all;
  std::int64_t start = 0;
  for (int number = 0; number < count; ++number) {
    all.push_back({split, number, start});
    start += all.back().size();
  }
  return all;
}

Slice::Slice(const Split& split, int number, std::int64_t start)
    : whole_(split.shape), shape_(split.shape), start_(start) {
  for (const std::int64_t extent : whole_) kept_.push_back({{0, extent}});
  std::vector<int> coordinates(split.axes.size());
  for (std::size_t i = split.axes.size(); i-- > 0; number /= split.axes[i].size) {
    coordinates[i] = number % split.axes[i].size;
  }
  for (std::size_t i = 0; i < split.axes.size(); ++i) {
    const auto [dim, size, parts] = split.axes[i];
    std::vector<Range> kept;
    for (int part = 0; part < parts; ++part) {
      const Range positions = chunk_of({0, shape_[dim]}, part, parts);
      take_indices(kept_[dim], chunk_of(positions, coordinates[i], size), kept);
    }
    shape_[dim] = sum_over(kept, &Range::size);
    kept_[dim] = std::move(kept);
    first_whole_ = std::max<std::size_t>(first_whole_, dim + 1);
  }
  size_ = size_of(shape_);
}

std::int64_t Slice::count_before(std::int64_t whole) const {
  std::int64_t count = 0;
  std::int64_t whole_stride = size_of(whole_);
  std::int64_t stride = size_;
  for (std::size_t dim = 0; dim < first_whole_; ++dim) {
    whole_stride /= whole_[dim];
    stride /= shape_[dim];
    const std::int64_t index = whole / whole_stride;
    whole %= whole_stride;
    bool is_kept = false;
    for (const Range run : kept_[dim]) {
      count += std::clamp<std::int64_t>(index - run.begin, 0, run.size) * stride;
      is_kept |= run.begin <= index && index < run.begin + run.size;
    }
    if (!is_kept) return count;
  }
  return count + whole;
}

Range Slice::within(Range whole) const {
  if (size_ == 0) return {};
  const std::int64_t begin = count_before(whole.begin);
  return {begin, count_before(whole.begin + whole.size) - begin};
}

std::vector<Slice::Run> Slice::runs(Range elements) const {
  std::vector<Run> all;
  for (std::int64_t at = elements.begin, end = at + elements.size; at < end;) {
    Run run{at, 0, end - at};
    std::int64_t whole_stride = size_of(whole_);
    std::int64_t stride = size_;
    std::int64_t rest = at;
    for (std::size_t dim = 0; dim < first_whole_; ++dim) {
      whole_stride /= whole_[dim];
      stride /= shape_[dim];
      std::int64_t position = rest / stride;
      rest %= stride;
      auto kept = kept_[dim].begin();
      for (; position >= kept->size; ++kept) position -= kept->size;
      run.in_whole += (kept->begin + position) * whole_stride;
      run.size = std::min(run.size, (kept->size - position) * stride - rest);
    }
    run.in_whole += rest;
    all.push_back(run);
    at += run.size;
  }
  return all;
}

}  // namespace shardwise
