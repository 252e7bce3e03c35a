#include "shardwise/engine.h"

#include "api/built_in.h"
#include "checkpoint/checkpoint.h"
#include "comm/wait.h"
#include "engine/core.h"
#include "util/errors.h"
#include "util/text.h"

namespace shardwise {
namespace {

constexpr std::string_view kExtra = "extra";

checkpoint::Model model_of(EngineCore& core) {
  checkpoint::Model model;
  for (const Parameter& p : core.context().table.tensors()) {
    if (p.group != Parameter::kNoGroup) continue;
    const bool is_raw = p.weight.dtype == DType::kByte;
    model.untrained.push_back({p.name,
                               std::string(checkpoint::ElementType::of(p.weight.dtype).name),
                               is_raw ? Shape{p.weight.size} : p.shape, p.weight});
  }
  return model;
}

}  // namespace

Engine::Engine(std::string_view rule, const std::vector<Parameter>& parameters,
               std::vector<Hyperparameters> groups, const Options& options,
               const std::shared_ptr<Communicator>& ranks) {
  const CurrentCall call("Engine's constructor");
  if (options.overlap_step) {
    throw InvalidInput(
        "overlap_step waits for each weight in PyTorch's hooks, so a C++ program cannot use it");
  }
  core_ = std::make_unique<EngineCore>(built_in_updater(rule), parameters, std::move(groups),
                                       options, ranks ? ranks : single_rank());
}

Engine::Engine(std::unique_ptr<EngineCore> core) : core_(std::move(core)) {}
Engine::Engine(Engine&& other) noexcept = default;
Engine& Engine::operator=(Engine&& other) noexcept = default;
Engine::~Engine() = default;

void Engine::add_gradient(std::size_t tensor, TensorView gradient) {
  const CurrentCall call("backward");
  core_->grads().add(tensor, {std::move(gradient)});
}

void Engine::unfreeze(std::size_t tensor) { core_->grads().unfreeze(tensor); }
void Engine::finish_backward() {
  const CurrentCall call("backward");
  core_->grads().finish_backward();
}
void Engine::set_sync(bool sync) { core_->grads().set_sync(sync); }
void Engine::discard_gradients() { core_->grads().discard_all(/*keep_zeros=*/false); }

void Engine::set(std::size_t group, const std::string& setting, double value) {
  std::vector<Hyperparameters>& groups = core_->groups();
  if (group >= groups.size()) {
    throw InvalidInput(
        concat("there is no parameter group ", group, "; there are ", groups.size()));
  }
  groups[group][setting] = value;
}

const StepReport& Engine::step(std::int64_t micro_batches) {
  const CurrentCall call("step");
  core_->step(micro_batches);
  return core_->last_step_with_trust_ratios();
}

std::vector<TensorView> Engine::full_parameters() {
  const CurrentCall call("full_parameters");
  return core_->full_parameters();
}

void Engine::save(const std::filesystem::path& folder, std::string_view extra) {
  const CurrentCall call("save");
  std::vector<checkpoint::FrontendArray> attachments;
  if (core_->context().dp_group->rank() == 0 && !extra.empty()) {
    attachments.push_back({std::string(kExtra), "uint8", {std::ssize(extra)}, bytes_of(extra)});
  }
  checkpoint::save(*core_, folder, model_of(*core_), attachments);
}

std::string Engine::load(const std::filesystem::path& folder) {
  const CurrentCall call("load");
  const std::string key = checkpoint::attachment_key(kExtra);
  std::string extra;
  const auto read_extra = [&](checkpoint::Reader& reader) {
    return error_from<std::exception>([&] { extra = reader.has(key) ? reader.read_all(key) : ""; });
  };
  checkpoint::load(*core_, folder, model_of(*core_),
                   {.check = read_extra, .restore = [](checkpoint::Reader&) { return ""; }});
  return extra;
}

double Engine::loss_scale() const { return core_->loss_scale(); }
MemoryUse Engine::memory() const { return core_->memory(); }
std::string Engine::describe() const { return core_->describe(); }

}  // namespace shardwise
