#include "checkpoint/weights.h"

#include <algorithm>
#include <set>

#include "util/errors.h"
#include "util/text.h"

namespace shardwise::checkpoint {

const ElementType& checked_type(const FrontendArray& array) {
  try {
    const ElementType& type = ElementType::named(array.dtype);
    if (element_count(array.shape) * type.bytes == array.memory.bytes()) return type;
    throw InvalidInput("its memory does not fit its shape");
  } catch (const InvalidInput& error) {
    throw InvalidInput(concat("'", array.name, "' cannot be in a checkpoint: ", error.what()));
  }
}

Weights::Weights(EngineContext& context, const Model& model) : context_(context) {
  for (std::size_t tensor = 0; tensor < context.table.size(); ++tensor) {
    const Parameter& p = context.table[tensor];
    const bool is_sharded = context.table.unit_of(tensor).has_value();
    if ((p.group == Parameter::kNoGroup && !is_sharded) || model.left_out.contains(p.name))
      continue;
    const std::string dtype(ElementType::of(p.weight.dtype).name);
    Weight& weight =
        weights_.emplace_back(Weight{{p.name, dtype, p.shape, p.weight}, tensor, p.group});
    if (is_sharded) weight.writer.reset();
    weight.is_copy = context.is_tied_duplicate(tensor);
    weight.split = context.table.split_of(tensor);
  }
  assign_writers();
  for (const FrontendArray& array : model.untrained) {
    if (model.left_out.contains(array.name)) continue;
    const SplitTensor* split = context.table.splits().find(array.name);
    if (split != nullptr && split->own().shape() != array.shape) {
      throw InvalidInput(concat("'", array.name, "' is no longer split as it was at shard()"));
    }
    weights_.push_back({.array = array, .tensor = {}, .split = split});
  }

  std::set<std::string_view> names;
  for (const Weight& weight : weights_) {
    checked_type(weight.array);
    if (names.insert(weight.array.name).second) continue;
    throw InvalidInput(concat("the model's '", weight.array.name, "' is no longer the parameter ",
                              "that was sharded; change a weight's values, not the parameter"));
  }
}

// Only the first shard group writes, since under a compressed rule the others' weights may differ.
void Weights::assign_writers() {
  std::vector<std::int64_t> loads(context_.plan.mesh.shard_size);
  std::vector<Weight*> largest_first;
  int turn = 0;
  for (Weight& weight : weights_) {
    if (!weight.writer || weight.is_copy) continue;
    // Ranks differ in the sizes of their slices, so those cannot go by size.
    if (weight.split != nullptr) {
      weight.writer = turn++ % mesh_of(weight).shard_size;
    } else {
      largest_first.push_back(&weight);
    }
  }
  const auto bytes = [](const Weight* weight) { return weight->array.memory.bytes(); };
  std::ranges::stable_sort(largest_first, std::greater(), bytes);
  for (Weight* weight : largest_first) {
    const auto lightest = std::ranges::min_element(loads);
    weight->writer = static_cast<int>(lightest - loads.begin());
    *lightest += bytes(weight);
  }
}

const DeviceMesh& Weights::mesh_of(const Weight& weight) const {
  return context_.table.splits().holders[weight.split != nullptr ? weight.split->holders : 0].mesh;
}

bool Weights::writes(const Weight& weight) const {
  const DeviceMesh& mesh = mesh_of(weight);
  return !weight.is_copy &&
         (weight.writer ? *weight.writer == mesh.dp_rank() : mesh.replicate_rank() == 0);
}

void Weights::add_to(PartWriter& writer, const Ranks& ranks) const {
  Ranks::ByTensor stripes = ranks.by_shard(context_.shards.layouts());
  for (const Weight& weight : weights_) {
    if (!writes(weight)) continue;
    const FrontendArray& array = weight.array;
    const std::string key = weight_key(array.name);
    if (weight.writer && weight.split == nullptr) {
      writer.add_full(key, checked_type(array), array.shape, array.memory);
      continue;
    }
    const std::int64_t start = start_of(weight.split);
    writer.describe(key, array_of(checked_type(array), array.shape, weight.split,
                                  weight.writer ? ranks.by_slice(*weight.split, *weight.writer)
                                                : stripes[weight.tensor.value()]));
    if (weight.writer) {
      writer.add(key, start, array.memory);
      continue;
    }
    for (const Range piece : context_.shards.pieces_of(weight.tensor.value())) {
      const Range elements{start + piece.begin, piece.size};
      writer.add(key, elements, [&shards = context_.shards, tensor = *weight.tensor, piece] {
        TensorView values = shards.open_piece(tensor, piece, Access::kRead);
        throw_if_any(shards.failure());
        return values;
      });
    }
  }
}

bool Weights::is_sharded(const Weight& weight) const {
  return weight.tensor && context_.table.unit_of(*weight.tensor);
}

std::vector<bool> Weights::sharded_tensors() const {
  std::vector<bool> sharded(context_.table.size());
  for (const Weight& weight : weights_) {
    if (is_sharded(weight)) sharded[weight.tensor.value()] = true;
  }
  return sharded;
}

void Weights::require_lost_weights_saved() const {
  context_.shards.flush();
  if (context_.shards.failure().empty()) return;
  for (const std::size_t tensor : where(sharded_tensors(), std::logical_not())) {
    if (!context_.table.unit_of(tensor)) continue;
    throw InvalidInput(concat("the weights on disk were lost, and this checkpoint leaves '",
                              context_.table[tensor].name,
                              "' out; build and shard the model anew, ",
                              "and then load it. The cause: ", context_.shards.failure()));
  }
}

void Weights::verify(Reader& reader) const {
  require_lost_weights_saved();
  for (const Weight& weight : weights_) {
    const std::vector<Range> pieces =
        is_sharded(weight) ? context_.shards.pieces_of(weight.tensor.value())
                           : std::vector{Range{0, element_count(weight.array.shape)}};
    for (const Range piece : pieces) {
      reader.verify(weight_key(weight.array.name), piece, weight.split);
    }
  }
}

void Weights::read(Reader& reader) const {
  const auto read = [&](const std::string& name, std::int64_t begin, const TensorView& values) {
    reader.read(weight_key(name), begin, values, context_.backend.get(),
                context_.table.splits().find(name));
  };
  for (const Weight& weight : weights_) {
    if (!is_sharded(weight)) read(weight.array.name, 0, weight.array.memory);
  }
  context_.shards.fill(sharded_tensors(),
                       [&](std::size_t tensor, std::int64_t begin, const TensorView& values) {
                         read(context_.table[tensor].name, begin, values);
                       });
  throw_if_any(context_.shards.failure());
}

}  // namespace shardwise::checkpoint
