#include "shardwise/options.h"

#include "bindings.h"
#include "layout/shape.h"
#include "shardwise/report.h"

namespace shardwise::bindings {

void bind_options(nb::module_& module) {
  nb::class_<Parameter>(module, "Parameter")
      .def(nb::init<std::string, std::vector<std::int64_t>, TensorView, int, bool>(),
           nb::arg("name"), nb::arg("shape"), nb::arg("weight"), nb::arg("group"),
           nb::arg("trainable"))
      .def("lack_memory", [](Parameter& p) {
        // The weight that was given only stands for the dtype and the device.
        p.weight = {nullptr, size_of(p.shape), p.weight.dtype, p.weight.device};
      });
  module.attr("NO_GROUP") = Parameter::kNoGroup;

  nb::enum_<Reduction>(module, "Reduction")
      .value("auto", Reduction::kAuto)
      .value("ordered", Reduction::kOrdered)
      .value("native", Reduction::kNative);

  nb::enum_<Offload>(module, "Offload")
      .value("none", Offload::kNone)
      .value("cpu", Offload::kCpu)
      .value("disk", Offload::kDisk);

  nb::enum_<ReshardAfter>(module, "ReshardAfter")
      .value("forward", ReshardAfter::kForward)
      .value("backward", ReshardAfter::kBackward)
      .value("step", ReshardAfter::kStep);

  nb::class_<LossScale>(module, "LossScale")
      .def(nb::init<>())
      .def_rw("initial", &LossScale::initial)
      .def_rw("dynamic", &LossScale::dynamic)
      .def_rw("window", &LossScale::window)
      .def_rw("hysteresis", &LossScale::hysteresis)
      .def_rw("minimum", &LossScale::minimum);

  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def_rw("stage", &Options::stage)
      .def_rw("clip_norm", &Options::clip_norm)
      .def_rw("loss_scale", &Options::loss_scale)
      .def_rw("reduction", &Options::reduction)
      .def_rw("shard_group_size", &Options::shard_group_size)
      .def_rw("exchange_bits", &Options::exchange_bits)
      .def_rw("bucket_size", &Options::bucket_size)
      .def_rw("state_bits", &Options::state_bits)
      .def_rw("master_bits", &Options::master_bits)
      .def_rw("threads", &Options::threads)
      .def_rw("max_skipped_steps", &Options::max_skipped_steps)
      .def_rw("offload", &Options::offload)
      .def_rw("offload_weights", &Options::offload_weights)
      .def_rw("offload_dir", &Options::offload_dir)
      .def_rw("overlap_step", &Options::overlap_step)
      .def_rw("reshard_after", &Options::reshard_after);

  nb::class_<StepReport>(module, "StepReport")
      .def_ro("grad_norm", &StepReport::grad_norm)
      .def_ro("clip_factor", &StepReport::clip_factor)
      .def_ro("skipped", &StepReport::skipped)
      .def_ro("skipped_in_a_row", &StepReport::skipped_in_a_row)
      .def_ro("bytes_sent", &StepReport::bytes_sent)
      .def_ro("phase", &StepReport::phase)
      .def_ro("trust_ratios", &StepReport::trust_ratios)
      .def_ro("warning", &StepReport::warning)
      .def_ro("wait_seconds", &StepReport::wait_seconds);

  nb::class_<MemoryUse>(module, "MemoryUse")
      .def_ro("weights", &MemoryUse::weights)
      .def_ro("state", &MemoryUse::state)
      .def_ro("gradients", &MemoryUse::gradients)
      .def_ro("buffers", &MemoryUse::buffers);
}

}  // namespace shardwise::bindings
