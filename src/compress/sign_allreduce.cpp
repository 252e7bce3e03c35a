#include "compress/sign_allreduce.h"

#include <algorithm>
#include <cmath>

#include "comm/messages.h"
#include "util/lists.h"

namespace shardwise {
namespace {

constexpr std::string_view kPaddingKey = "padding_error/";

float root_mean_square(double squares, std::int64_t count) {
  return static_cast<float>(std::sqrt(squares / static_cast<double>(count)));
}

double squares_of(double value, std::int64_t count) {
  return value * value * static_cast<double>(count);
}

/// Returns what is sent, and leaves the error.
double quantize_one(double& value, float scale) {
  const double sent = value >= 0 ? scale : -scale;
  value -= sent;
  return sent;
}

/// Calls `work(bucket, values)` for one of the state's arrays, which it may change.
template <class Work>
void for_each_array(ShardedState& state, std::size_t array, const Work& work) {
  const StateUse use = StateUse::updating(array);
  state.for_each_bucket(
      use, [&](std::size_t bucket) { work(bucket, state.open(bucket, use).state[array]); });
}

}  // namespace

SignAllreduce::SignAllreduce(EngineContext& context, ShardedState& state, Joining joining)
    : context_(context),
      state_(state),
      workers_(context.plan.mesh.replicate_size),
      me_(context.plan.mesh.replicate_rank()),
      cuts_(context.table, workers_, joining) {}

std::span<double> SignAllreduce::padding_errors(std::size_t vector) {
  std::vector<double>& errors =
      state_.scalars()[std::string(kPaddingKey) + cuts_.vectors[vector].name];
  // Another number of workers had other padding.
  if (std::ssize(errors) != std::int64_t{2} * workers_) errors.assign(std::size_t{2} * workers_, 0);
  return errors;
}

void SignAllreduce::run(const PassDriver& messages) {
  const std::vector<bool>& chosen = messages.chosen();
  active_.clear();
  for (const CompressedVector& vector : cuts_.vectors) {
    active_.push_back(std::ranges::any_of(vector.tensors, [&](auto t) { return chosen[t]; }));
    for (const std::size_t tensor : vector.tensors) {
      state_.require_all(tensor, StateMask().set(passes::kWorkerError).set(passes::kServerError));
    }
  }
  if (!contains(active_, true)) return;

  const std::int64_t run_bytes = cuts_.bits_per_server / 8;
  const TensorView outgoing = context_.buffers.take_as_state(DType::kByte, run_bytes * workers_);
  const TensorView incoming = context_.buffers.take_as_state(DType::kByte, outgoing.size);
  const std::vector<std::int64_t> counts(workers_, run_bytes);

  const Scales own_scales = send_signs(messages, outgoing);
  const Pending arrival = context_.replicate_group->all_to_all(outgoing, counts, incoming, counts);
  const Scales worker_scales = gather_lists(*context_.replicate_group, own_scales);
  arrival->wait();

  const std::vector<ExactSum> squares =
      sum_values(*context_.dp_group, average(chosen, incoming, worker_scales));
  const Scales chunk_scales = server_scales(worker_scales, squares);
  return_signs(chosen, outgoing, chunk_scales);
  context_.replicate_group->all_gather(outgoing)->wait();
  unpack(messages, outgoing, chunk_scales);
}

SignAllreduce::Scales SignAllreduce::send_signs(const PassDriver& messages,
                                                const TensorView& bits) {
  const auto measured = messages.measure([](std::size_t) { return passes::AddError{}; });
  std::vector<ExactSum> squares = mapped(cuts_.vectors, [&](const CompressedVector& vector) {
    return sum_over(vector.tensors, [&](std::size_t tensor) { return measured[tensor][0]; });
  });
  squares = sum_values(*context_.shard_group, std::move(squares));

  Scales scales;
  for (std::size_t v = 0; v < squares.size(); ++v) {
    const std::int64_t padded = cuts_.vectors[v].chunk_size * workers_;
    const double padding = squares_of(padding_errors(v)[me_], padded - cuts_.vectors[v].size);
    scales.push_back(root_mean_square(squares[v].value() + padding, padded));
  }

  for_each_array(state_, passes::kWorkerError, [&](std::size_t bucket, const TensorView& errors) {
    std::vector<Quantize> jobs;
    for (const Cell& cell : cuts_.cells[bucket]) {
      if (!messages.chosen()[cell.tensor]) continue;
      jobs.push_back({errors.slice(cell.range.begin, cell.range.size),
                      signs_of(cell, cell.server, bits, scales[cell.vector])});
    }
    context_.backend->quantize(jobs);
  });
  return scales;
}

std::vector<ExactSum> SignAllreduce::average(const std::vector<bool>& chosen,
                                             const TensorView& bits, const Scales& scales) {
  std::vector<ExactSum> squares(scales.size());
  for_each_array(state_, passes::kServerError, [&](std::size_t bucket, const TensorView& errors) {
    std::vector<SignSum> sums;
    std::vector<std::size_t> chunks;
    for (const Cell& cell : cuts_.cells[bucket]) {
      if (cell.server != me_ || !chosen[cell.tensor]) continue;
      SignSum& sum = sums.emplace_back(SignSum{served(cell, errors), {}});
      for (int worker = 0; worker < workers_; ++worker) {
        const float share = scales[at(worker, cell.vector)] / static_cast<float>(workers_);
        sum.terms.push_back(signs_of(cell, worker, bits, share));
      }
      chunks.push_back(at(cell.chunk, cell.vector));
    }
    const std::vector<ExactSum> measured = context_.backend->add_signs(sums);
    for (std::size_t i = 0; i < chunks.size(); ++i) squares[chunks[i]] += measured[i];
  });
  return squares;
}

SignAllreduce::Scales SignAllreduce::server_scales(const Scales& worker_scales,
                                                   const std::vector<ExactSum>& squares) {
  Scales scales(squares.size());
  for (const std::size_t v : where(active_)) {
    const CompressedVector& vector = cuts_.vectors[v];
    const std::span<double> errors = padding_errors(v);
    double mean = 0;
    for (int worker = 0; worker < workers_; ++worker) {
      mean += quantize_one(errors[worker], worker_scales[at(worker, v)]) / workers_;
    }
    for (int chunk = 0; chunk < workers_; ++chunk) {
      double& padding = errors[workers_ + chunk] += mean;
      const double all =
          squares[at(chunk, v)].value() + squares_of(padding, vector.padding_in(chunk));
      scales[at(chunk, v)] = root_mean_square(all, vector.chunk_size);
      quantize_one(padding, scales[at(chunk, v)]);
    }
  }
  return scales;
}

void SignAllreduce::return_signs(const std::vector<bool>& chosen, const TensorView& bits,
                                 const Scales& scales) {
  for_each_array(state_, passes::kServerError, [&](std::size_t bucket, const TensorView& errors) {
    std::vector<Quantize> jobs;
    for (const Cell& cell : cuts_.cells[bucket]) {
      if (cell.server != me_ || !chosen[cell.tensor]) continue;
      jobs.push_back(
          {served(cell, errors), signs_of(cell, me_, bits, scales[at(cell.chunk, cell.vector)])});
    }
    context_.backend->quantize(jobs);
  });
}

void SignAllreduce::unpack(const PassDriver& messages, const TensorView& bits,
                           const Scales& scales) {
  for (std::size_t bucket = 0; bucket < cuts_.cells.size(); ++bucket) {
    std::vector<SignSum> sums;
    for (const Cell& cell : cuts_.cells[bucket]) {
      if (!messages.chosen()[cell.tensor]) continue;
      sums.push_back({messages.gradients().shard(bucket).slice(cell.range.begin, cell.range.size),
                      {signs_of(cell, cell.server, bits, scales[at(cell.chunk, cell.vector)])},
                      /*restart=*/true});
    }
    context_.backend->add_signs(sums);
  }
}

void SignAllreduce::forget_errors(Backend& backend, ShardedState& state) {
  for (const std::size_t array : {passes::kWorkerError, passes::kServerError}) {
    for_each_array(state, array,
                   [&](std::size_t, const TensorView& errors) { backend.zero(errors); });
  }
  std::erase_if(state.scalars(),
                [](const auto& entry) { return entry.first.starts_with(kPaddingKey); });
}

}  // namespace shardwise
