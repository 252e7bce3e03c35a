#include "engine/grads/quantized_allreduce.h"

#include <vector>

#include "util/lists.h"

namespace shardwise {
namespace {

/// A message has one run for each replica. A run holds one subshard: as bf16, or as its 8-bit codes
/// and then their scales.
class Message {
 public:
  Message(EngineContext& context, std::int64_t subshard_size)
      : backend_(context.backend.get()),
        is_int8_(context.plan.exchange_bits == 8),
        size_(subshard_size),
        run_bytes_(round_up(is_int8_ ? size_ + 2 * (size_ / kBlock) : 2 * size_, kAlignment)),
        bytes_(context.buffers.take_as_state(DType::kByte,
                                             run_bytes_ * context.plan.mesh.replicate_size)) {}

  [[nodiscard]] const TensorView& bytes() const { return bytes_; }
  [[nodiscard]] std::int64_t run_bytes() const { return run_bytes_; }

  /// A part is a tensor's elements within a subshard. Only 8 bits have `errors`.
  struct Part {
    int run = 0;
    Segment segment;
    TensorView values;
    TensorView errors;
  };

  void write(std::span<const Part> parts) const {
    if (!is_int8_) {
      return backend_->copy(mapped(parts, [&](const Part& part) {
        return Copy{halves(part.run, part.segment), part.values};
      }));
    }
    backend_->encode_int8(mapped(parts, [&](const Part& part) {
      return Int8Encode{part.values, part.errors, blocks(part.run, part.segment)};
    }));
  }

  /// Sets each part's values to the sum of `runs` runs, from its own on.
  void read(std::span<const Part> parts, int runs) const {
    if (is_int8_) return backend_->add_int8(sums<Int8Sum>(parts, runs, &Message::blocks));
    backend_->add(sums<Sum>(parts, runs, &Message::halves));
  }

 private:
  /// A GPU can then load several elements of any run at once.
  static constexpr std::int64_t kAlignment = 16;

  [[nodiscard]] TensorView halves_at(std::int64_t byte, std::int64_t count) const {
    TensorView view = bytes_.slice(byte, count);
    view.dtype = DType::kBFloat16;
    return view;
  }

  [[nodiscard]] TensorView halves(int run, const Segment& s) const {
    return halves_at(run * run_bytes_ + 2 * s.offset, s.size());
  }

  [[nodiscard]] Int8Blocks blocks(int run, const Segment& s) const {
    const std::int64_t start = run * run_bytes_;
    return {bytes_.slice(start + s.offset, s.size()),
            halves_at(start + size_ + 2 * (s.offset / kBlock), (s.size() + kBlock - 1) / kBlock)};
  }

  template <class AnySum, class Term>
  [[nodiscard]] std::vector<AnySum> sums(std::span<const Part> parts, int runs, Term term) const {
    return mapped(parts, [&](const Part& part) {
      AnySum sum{part.values, {}, /*restart=*/true};
      for (int i = 0; i < runs; ++i) sum.terms.push_back((this->*term)(part.run + i, part.segment));
      return sum;
    });
  }

  Backend* backend_;
  bool is_int8_;
  std::int64_t size_;
  std::int64_t run_bytes_;
  TensorView bytes_;
};

class Allreduce {
 public:
  Allreduce(EngineContext& context, std::span<const TensorView> shards, ExchangeErrors& errors)
      : context_(context), replicas_(*context.replicate_group), shards_(shards), errors_(errors) {}

  void run() {
    errors_.prepare();
    for (std::size_t bucket = 0; bucket < shards_.size(); ++bucket) scatter(bucket);
    scatters_.drain();
    gathers_.drain();
  }

 private:
  using Parts = std::vector<Message::Part>;

  [[nodiscard]] std::int64_t subshard_size(std::size_t bucket) const {
    return context_.table.subshard(bucket).size;
  }

  [[nodiscard]] ExchangeErrors::Arrays errors_of(std::size_t bucket) const {
    return context_.plan.has_exchange_errors() ? errors_.pending(bucket) : ExchangeErrors::Arrays{};
  }

  /// Adds the parts of one replica's subshard. Its errors start at `first_error` of `errors`.
  /// Padding is left out, since a NaN that got there would never be cleared.
  void add_parts(std::size_t bucket, int replica, const TensorView& errors,
                 std::int64_t first_error, Parts& parts) const {
    const std::int64_t size = subshard_size(bucket);
    const Range range{context_.table.shard(bucket).begin + replica * size, size};
    for (const Segment& s : context_.table.buckets()[bucket].segments_in(range)) {
      parts.push_back(
          {replica, s, shards_[bucket].slice(replica * size + s.offset, s.size()),
           errors.data == nullptr ? errors : errors.slice(first_error + s.offset, s.size())});
    }
  }

  void scatter(std::size_t bucket) {
    const std::int64_t size = subshard_size(bucket);
    Parts parts;
    for (int replica = 0; replica < replicas_.size(); ++replica) {
      add_parts(bucket, replica, errors_of(bucket).worker, replica * size, parts);
    }
    const Message outgoing(context_, size);
    const Message incoming(context_, size);
    outgoing.write(parts);
    const std::vector<std::int64_t> counts(replicas_.size(), outgoing.run_bytes());
    scatters_.push(replicas_.all_to_all(outgoing.bytes(), counts, incoming.bytes(), counts),
                   [this, bucket, incoming, parts = std::move(parts)] {
                     serve(bucket, incoming);
                     gathers_.push(replicas_.all_gather(incoming.bytes()),
                                   [incoming, parts] { incoming.read(parts, 1); });
                   });
  }

  /// Adds up the runs of `message`, and replaces this replica's own by that sum.
  void serve(std::size_t bucket, const Message& message) const {
    Parts parts;
    add_parts(bucket, replicas_.rank(), errors_of(bucket).server, 0, parts);
    Parts from_first = parts;
    for (Message::Part& part : from_first) part.run = 0;
    message.read(from_first, replicas_.size());
    message.write(parts);
  }

  EngineContext& context_;
  Communicator& replicas_;
  std::span<const TensorView> shards_;
  ExchangeErrors& errors_;
  TransferWindow scatters_{context_.plan.buckets_in_flight()};
  TransferWindow gathers_{context_.plan.buckets_in_flight()};
};

}  // namespace

void quantized_allreduce(EngineContext& context, std::span<const TensorView> shards,
                         ExchangeErrors& errors) {
  Allreduce(context, shards, errors).run();
}

}  // namespace shardwise
