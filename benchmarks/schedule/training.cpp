// The calls here follow python/shardwise/_model/stage3/passes.py, _grads/hooks.py,
// _runtime/step.py and _runtime/step_overlap.py. A change to their calls belongs here too.
#include "schedule/training.h"

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "api/built_in.h"
#include "engine/core.h"
#include "schedule/recording_gpu.h"
#include "schedule/recording_ranks.h"

namespace shardwise::schedule {
namespace {

constexpr std::size_t kRoot = 0;
constexpr DType kDType = DType::kBFloat16;

/// The root has what no block has, and block b is unit b + 1.
std::vector<Unit> units_of(const Model& model) {
  std::vector<Unit> units = {{"the root", std::nullopt, model.embedding}};
  units[kRoot].tensors.insert(units[kRoot].tensors.end(), model.head.begin(), model.head.end());
  for (const Model::Positions& block : model.blocks) {
    units.push_back({std::to_string(units.size() - 1), kRoot, block});
    std::ranges::sort(units.back().tensors);
  }
  return units;
}

class Training final : private UnitMemory {
 public:
  explicit Training(const Job& job)
      : job_(job),
        units_(is_stage3() ? units_of(model_) : std::vector<Unit>{}),
        gathered_(units_.size()),
        engine_(built_in_updater(job.rule), parameters(), {{{"lr", 1e-4}, {"weight_decay", 0.1}}},
                options(), recording_ranks(trace_, job.ranks), Partition{units_, 1, {}}) {
    if (!is_stage3()) return;
    unsharder_.connect(this);
    engine_.allocate_state();
  }

  /// The result is a copy, which lacks what the engine does when it is destroyed.
  Recording run() {
    for (std::size_t number = 0; number < kRecordedSteps; ++number) {
      if (number == kWarmUpSteps) gpu_.reset_peak();
      trace_.begin_step();
      for (int micro_batch = 0; micro_batch < job_.micro_batches; ++micro_batch) {
        forward();
        backward();
      }
      step();
    }
    return {trace_, peak_buffer_bytes_, gpu_.peak_bytes()};
  }

 private:
  [[nodiscard]] bool is_stage3() const { return job_.options.stage == 3; }

  /// Stage 3 gathers in the forward anyway, so shard() turns `overlap_step` off there.
  [[nodiscard]] bool has_pending_weights() const {
    return job_.options.overlap_step && !is_stage3();
  }

  [[nodiscard]] Options options() const {
    Options options = job_.options;
    options.clip_norm = 1;
    options.threads = 1;
    options.overlap_step = has_pending_weights();
    return options;
  }

  TensorView allocate(std::size_t tensor) {
    return gpu_.allocate(kDType, model_.weights[tensor].size);
  }

  /// The engine's views keep the weights alive, and stage 3 drops them.
  std::vector<Parameter> parameters() {
    std::vector<Parameter> all;
    all.reserve(model_.weights.size());
    for (const Weight& w : model_.weights) all.push_back({w.name, {w.size}, allocate(all.size())});
    return all;
  }

  std::vector<TensorView> memory(std::size_t unit) override {
    if (gathered_[unit].empty()) {
      for (const std::size_t t : units_[unit].tensors) gathered_[unit].push_back(allocate(t));
    }
    return gathered_[unit];
  }

  bool release(std::size_t unit) override {
    gathered_[unit].clear();
    return true;
  }

  void compute(std::size_t tensor, int products) {
    add_compute(trace_, model_.weights[tensor], products * job_.tokens);
  }

  void note_buffers() {
    peak_buffer_bytes_ = std::max(peak_buffer_bytes_, engine_.memory().buffers);
  }

  /// Surrounds a module's forward with its hooks. A part of the root enters no unit of its own.
  template <class Forward>
  void call_module(std::optional<std::size_t> unit, const Forward& forward) {
    if (!is_stage3()) return forward();
    unsharder_.begin_forward();
    if (unit) unsharder_.enter(*unit, /*on_demand=*/false);
    note_buffers();
    forward();
    if (unit) unsharder_.leave(*unit, /*stays=*/true);
    unsharder_.end_forward(/*expects_backward=*/unit.has_value());
  }

  void forward_through(std::optional<std::size_t> unit, const Model::Positions& tensors) {
    call_module(unit, [&] {
      for (const std::size_t tensor : tensors) {
        if (has_pending_weights()) engine_.wait_for_weight(tensor);
        compute(tensor, 1);
      }
    });
  }

  void forward() {
    call_module(kRoot, [&] {
      forward_through(std::nullopt, model_.embedding);
      for (std::size_t block = 0; block < model_.blocks.size(); ++block) {
        forward_through(block + 1, model_.blocks[block]);
      }
      forward_through(std::nullopt, model_.head);
    });
  }

  void backward_through(const Model::Positions& tensors) {
    for (std::size_t i = tensors.size(); i-- > 0;) {
      compute(tensors[i], 2);
      engine_.grads().add(tensors[i], {allocate(tensors[i]), /*exclusive=*/true});
    }
    note_buffers();
  }

  void backward() {
    if (is_stage3()) {
      unsharder_.begin_backward(/*reached=*/0);
      unsharder_.enter_backward(kRoot, {});
    }
    backward_through(model_.head);
    for (std::size_t block = model_.blocks.size(); block-- > 0;) {
      if (is_stage3()) unsharder_.enter_backward(block + 1, {kRoot});
      backward_through(model_.blocks[block]);
    }
    backward_through(model_.embedding);
    if (is_stage3()) unsharder_.end_backward();
    engine_.grads().finish_backward();
  }

  void apply_step() {
    if (has_pending_weights()) {
      trace_.wait_stream(Stream::kSide, Stream::kCompute);
      trace_.current_stream = Stream::kSide;
    }
    engine_.apply_step();
    trace_.current_stream = Stream::kCompute;
  }

  void step() {
    if (has_pending_weights()) engine_.wait_for_weights();
    if (is_stage3()) unsharder_.release_idle();
    engine_.report_scaling(/*saw_backward=*/true, /*scaled=*/false);
    const GradStatus status = engine_.begin_step(Call::kStep, job_.micro_batches);
    // A step that updates nothing would look wonderfully cheap.
    if (!status.finite || !status.has_gradient) throw std::logic_error("the step was skipped");
    apply_step();
    note_buffers();
    if (is_stage3()) unsharder_.refresh();
    engine_.finish_step();
    engine_.grads().discard_all(/*keep_zeros=*/false);
  }

  const Job& job_;
  Trace trace_;
  std::int64_t peak_buffer_bytes_ = 0;
  RecordingGpu gpu_{trace_};
  Model model_{job_.architecture};
  std::vector<Unit> units_;
  std::vector<std::vector<TensorView>> gathered_;
  EngineCore engine_;
  Unsharder& unsharder_ = engine_.unsharder();
};

}  // namespace

Recording record_training(const Job& job) { return Training(job).run(); }

}  // namespace shardwise::schedule
