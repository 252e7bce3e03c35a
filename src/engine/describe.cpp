#include "engine/describe.h"

#include <iomanip>
#include <map>

#include "util/text.h"

namespace shardwise {
namespace {

std::string sharding_text(const EngineContext& context) {
  const DeviceMesh& mesh = context.plan.mesh;
  std::string where = concat("stage ", context.plan.stage, " on ", counted(mesh.dp_size(), "rank"));
  if (mesh.dp_size() == 1) return where;
  std::string over = concat(where, " over ", context.dp_group->name());
  if (mesh.shard_size == 1) return over + ", each with all state";
  if (mesh.replicate_size == 1) return over;
  return concat(over, ", in ", mesh.replicate_size, " shard groups of ", mesh.shard_size);
}

std::string units_text(const EngineContext& context) {
  const Unit* largest = nullptr;
  std::int64_t most = -1;
  for (const Unit& unit : context.partition.units) {
    std::int64_t bytes = 0;
    for (const std::size_t tensor : unit.tensors) bytes += context.table[tensor].weight.bytes();
    if (bytes > most) std::tie(largest, most) = std::pair(&unit, bytes);
  }
  const auto inner = std::ssize(context.partition.units) - 1;
  if (inner == 0) return "the whole model is gathered at once; to gather less, pass units=";
  return concat("the root and ", inner, " more; the largest is ", largest->name, ", ",
                bytes_text(most));
}

std::string weights_text(const TensorTable& table) {
  std::map<DType, std::int64_t> trained;
  std::int64_t frozen = 0;
  for (std::size_t tensor = 0; tensor < table.size(); ++tensor) {
    const Parameter& p = table[tensor];
    if (table.is_placed(tensor)) {
      trained[p.weight.dtype] += p.weight.size;
    } else if (p.group != Parameter::kNoGroup) {
      frozen += p.weight.size;
    }
  }
  std::vector<std::string> parts;
  parts.reserve(trained.size() + 1);
  for (const auto& [dtype, count] : trained) {
    parts.push_back(concat(count, " in ", dtype_name(dtype),
                           DTypes::of(dtype).has_master() ? " with fp32 masters" : ""));
  }
  if (frozen > 0 || parts.empty()) parts.push_back(concat(frozen, " frozen"));
  return join(parts);
}

}  // namespace

std::string describe_plan(const EngineContext& context, const Updater& updater,
                          const MemoryUse& memory, const std::vector<std::string>& notes) {
  std::ostringstream table;
  table << "shardwise " SHARDWISE_VERSION;
  const auto row = [&](std::string_view label, const std::string& text) {
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line); label = "") {
      table << "\n  " << std::left << std::setw(12) << label << line;
    }
  };
  const Plan& plan = context.plan;
  const auto buckets = static_cast<std::int64_t>(context.table.buckets().size());
  row("rule", updater.describe());
  row("kernel", context.backend->describe());
  row("offload", plan.placement.describe_offload());
  row("sharding", sharding_text(context));
  if (plan.stage == 3) row("units", units_text(context));
  if (context.is_pipelined()) {
    row("pipeline",
        concat("pipeline stage ", context.pp_group->rank() + 1, " of ", context.partition.pp_size,
               ", ", counted(std::ssize(context.partition.tied), "tied weight")));
  }
  row("reduction", concat(plan.ordered ? "ordered" : "native", ", summed in fp32, ",
                          counted(buckets, "bucket")));
  row("weights", weights_text(context.table));
  row("clip norm", plan.clip_norm_text());
  row("loss scale", plan.loss_scale_text());
  row("per rank", concat("weights ", bytes_text(memory.weights), ", state ",
                         bytes_text(memory.state), ", gradients ", bytes_text(memory.gradients)));
  for (const std::string& note : notes) row("note", note);
  return table.str();
}

}  // namespace shardwise
