#include "api/built_in.h"
#include "bindings.h"
#include "engine/core.h"
#include "units.h"

namespace shardwise::bindings {

void bind_engine(nb::module_& module) {
  bind_units(module);
  const nb::class_<UpdaterFactory> updater(module, "Updater");
  module.def("built_in_updater", &built_in_updater);

  nb::enum_<Call>(module, "Call").value("step", Call::kStep).value("method", Call::kMethod);

  nb::enum_<StateDictUse>(module, "StateDictUse")
      .value("taken", StateDictUse::kTaken)
      .value("pickled", StateDictUse::kPickled);

  using GradStatus = EngineCore::GradStatus;
  nb::class_<GradStatus>(module, "GradStatus")
      .def_ro("finite", &GradStatus::finite)
      .def_ro("has_gradient", &GradStatus::has_gradient)
      .def_ro("mean_loss", &GradStatus::mean_loss);

  nb::class_<EngineCore>(module, "Engine")
      .def(nb::init<const UpdaterFactory&, const std::vector<Parameter>&,
                    std::vector<Hyperparameters>, const Options&,
                    const std::shared_ptr<Communicator>&, Partition,
                    const std::vector<std::string>&>(),
           nb::arg("updater"), nb::arg("parameters"), nb::arg("groups"), nb::arg("options"),
           nb::arg("ranks"), nb::arg("partition") = Partition{},
           nb::arg("frontend_signature") = std::vector<std::string>{}, WithoutGil())
      .def(
          "add_group",
          [](EngineCore& engine, Hyperparameters group, const std::vector<Parameter>& parameters) {
            engine.add_group(std::move(group), parameters);
          },
          WithoutGil())
      .def("defer_error", &EngineCore::defer_error)
      .def("set_groups",
           [](EngineCore& engine, std::vector<Hyperparameters> groups) {
             engine.groups() = std::move(groups);
           })
      .def("set_frontend_signature", &EngineCore::set_frontend_signature)
      .def("report_state_dict", &EngineCore::report_state_dict)
      .def("rebind", &EngineCore::rebind)
      .def("add_gradient", &EngineCore::add_gradient, nb::arg("tensor"), nb::arg("gradient"),
           nb::arg("exclusive"), WithoutGil())
      .def("unfreeze", &EngineCore::unfreeze)
      .def("mark_unused", &EngineCore::mark_unused)
      .def("finish_backward", &EngineCore::finish_backward, WithoutGil())
      .def("set_sync", &EngineCore::set_sync)
      .def("rescale_gradient", &EngineCore::rescale_gradient, WithoutGil())
      .def("discard_gradient", &EngineCore::discard_gradient, WithoutGil())
      .def("discard_gradients", &EngineCore::discard_gradients, nb::arg("keep_zeros"), WithoutGil())
      .def("add_zero_gradient", &EngineCore::add_zero_gradient)
      .def("forget_consumed_gradients",
           [](EngineCore& engine, const std::vector<std::size_t>& tensors) {
             engine.forget_consumed_gradients(tensors);
           })
      .def("consumed", &EngineCore::consumed)
      .def("present", &EngineCore::present)
      .def("report_error", &EngineCore::report_error)
      .def("report_scaling", &EngineCore::report_scaling)
      .def("check", &EngineCore::check, WithoutGil())
      .def("update", &EngineCore::update, WithoutGil())
      .def("finish_step", &EngineCore::finish_step)
      .def_prop_ro("last_step", &EngineCore::last_step, nb::rv_policy::reference_internal)
      .def("full_parameters", &EngineCore::full_parameters, WithoutGil())
      .def("full_gradients", &EngineCore::full_gradients, WithoutGil())
      .def_prop_ro("loss_scale", &EngineCore::loss_scale)
      .def("memory", &EngineCore::memory)
      .def("describe", &EngineCore::describe);
}

}  // namespace shardwise::bindings
