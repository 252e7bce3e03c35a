#include "engine/describe.h"

#include <iomanip>
#include <map>

#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

std::string sharding_text(int stage, const DeviceMesh& mesh, const Communicator& dp_group) {
  std::string ranks = concat("stage ", stage, " on ", counted(mesh.dp_size(), "rank"));
  if (mesh.dp_size() == 1) return ranks;
  std::string over = concat(ranks, " over ", dp_group.name());
  if (mesh.shard_size == 1) return over + ", each with all state";
  if (mesh.replicate_size == 1) return over;
  return concat(over, ", in ", mesh.replicate_size, " shard groups of ", mesh.shard_size);
}

std::string splits_text(const TensorTable& table, const DeviceMesh& mesh) {
  std::vector<std::string> lines;
  if (mesh.tp_size > 1) {
    lines.push_back(
        concat(mesh.data_size(), " data-parallel x ", mesh.tp_size, " tensor-parallel ranks"));
  }
  const Splits& splits = table.splits();
  for (std::size_t number = 1; number < splits.holders.size(); ++number) {
    const auto count = std::ranges::count_if(
        splits.tensors, [&](const auto& entry) { return entry.second.holders == number; });
    const Holders& holders = splits.holders[number];
    const bool are_experts = holders.mesh.dp_size() < mesh.data_size();
    lines.push_back(concat(counted(count, "tensor"), " in ", holders.by_slice.size(),
                           " slices, each on ", counted(holders.mesh.dp_size(), "rank"),
                           are_experts ? ", as experts that get other ranks' tokens" : ""));
  }
  return join(lines, "\n");
}

std::string exchange_text(const Plan& plan) {
  if (!plan.quantizes_exchange()) return plan.exchange_warning();
  if (!plan.has_exchange_errors()) {
    return "16 bits between shard groups. This changes the maths:\n"
           "each group's gradient, and their sum, is rounded to bf16";
  }
  return "8 bits between shard groups, with error feedback. This changes the maths:\n"
         "each group's gradient, and their sum, is rounded to 255 levels per 128 elements";
}

std::string offload_text(Placement placement, OptimizerState& state) {
  const std::vector<OptimizerState*> members = state.members();
  const auto custom = std::ranges::count_if(members, [](const OptimizerState* member) {
    return member->cut_of(kMasterName) == Cut::kFullTensors;
  });
  const std::string mapped = "in a file mapping, of which a few tensors at a time are in memory";
  if (placement.offload != Offload::kDisk || custom == 0) return placement.describe_offload();
  if (custom < std::ssize(members) || placement.disk_access.find("tmpfs") != std::string::npos) {
    return concat(placement.describe_offload(), "\na custom optimizer's is ", mapped);
  }
  placement.disk_access = mapped;
  return placement.describe_offload();
}

std::string units_text(std::span<const Unit> units, const TensorTable& table) {
  const auto bytes = [&](const Unit& unit) { return table.bytes_in(unit); };
  const Unit& largest = *std::ranges::max_element(units, {}, bytes);
  const auto inner = std::ssize(units) - 1;
  if (inner == 0) return "the whole model is gathered at once; to gather less, pass units=";
  return concat("the root and ", inner, " more; the largest is ", largest.name, ", ",
                bytes_text(bytes(largest)));
}

std::string weights_text(const TensorTable& table, const Bits& bits) {
  std::map<DType, std::int64_t> trained;
  std::int64_t frozen = 0;
  for (std::size_t tensor = 0; tensor < table.size(); ++tensor) {
    const Parameter& p = table[tensor];
    if (table.is_placed(tensor)) {
      trained[p.weight.dtype] += p.weight.size;
    } else if (p.group != Parameter::kNoGroup || table.unit_of(tensor)) {
      frozen += p.weight.size;
    }
  }
  std::vector<std::string> texts = mapped(trained, [&](const auto& entry) {
    const bool is_fp32 = bits.master_of(entry.first) == Encoding::kFloat32;
    return concat(entry.second, " in ", dtype_name(entry.first),
                  DTypes::of(entry.first).has_master() && is_fp32 ? " with fp32 masters" : "");
  });
  if (frozen > 0 || texts.empty()) texts.push_back(concat(frozen, " frozen"));
  return join(texts);
}

}  // namespace

std::string describe_plan(const EngineContext& context, Updater& updater, const MemoryUse& memory,
                          const std::vector<std::string>& notes) {
  std::ostringstream table;
  table << "shardwise " SHARDWISE_VERSION;
  const auto row = [&](std::string_view label, const std::string& text) {
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line); label = "") {
      table << "\n  " << std::left << std::setw(12) << label << line;
    }
  };
  const Plan& plan = context.plan;
  row("rule", updater.describe());
  row("kernel", context.backend->describe());
  row("offload", offload_text(plan.placement, updater.state()));
  row("sharding", sharding_text(plan.stage, plan.mesh, *context.dp_group));
  row("split", splits_text(context.table, plan.mesh));
  if (plan.stage == 3) row("units", units_text(context.partition.units, context.table));
  if (plan.reshard_after != ReshardAfter::kForward) {
    row("reshard", "units stay gathered until after " + plan.reshard_after_text());
  }
  if (plan.overlap_step) row("overlap", "step() returns before the new weights have arrived");
  if (context.is_pipelined()) {
    row("pipeline",
        concat("pipeline stage ", context.pp_group->rank() + 1, " of ", context.partition.pp_size,
               ", ", counted(std::ssize(context.partition.tied), "tied weight")));
  }
  row("reduction", concat(plan.ordered ? "ordered" : "native", ", summed in fp32, ",
                          counted(std::ssize(context.table.buckets()), "bucket")));
  row("weights", weights_text(context.table, plan.bits));
  row("fewer bits", plan.bits.describe());
  row("exchange", exchange_text(plan));
  row("clip norm", plan.clip_norm_text());
  row("loss scale", plan.loss_scale_text());
  row("per rank", concat("weights ", bytes_text(memory.weights), ", state ",
                         bytes_text(memory.state), ", gradients ", bytes_text(memory.gradients)));
  for (const std::string& note : notes) row("note", note);
  return table.str();
}

}  // namespace shardwise
