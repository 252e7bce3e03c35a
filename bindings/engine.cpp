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

  using Verdict = EngineCore::Verdict;
  nb::class_<Verdict>(module, "Verdict")
      .def_ro("finite", &Verdict::finite)
      .def_ro("has_gradient", &Verdict::has_gradient)
      .def_ro("mean_loss", &Verdict::mean_loss);

  nb::class_<EngineCore>(module, "Engine")
      .def(nb::init<const UpdaterFactory&, const std::vector<Parameter>&,
                    std::vector<Hyperparameters>, const Options&,
                    const std::shared_ptr<Communicator>&, Partition,
                    const std::vector<std::string>&>(),
           nb::arg("updater"), nb::arg("parameters"), nb::arg("groups"), nb::arg("options"),
           nb::arg("ranks"), nb::arg("partition") = Partition{},
           nb::arg("host_terms") = std::vector<std::string>{}, WithoutGil())
      .def(
          "add_group",
          [](EngineCore& engine, Hyperparameters group, const std::vector<Parameter>& parameters) {
            engine.add_group(std::move(group), parameters);
          },
          WithoutGil())
      .def("refuse_next_call", &EngineCore::refuse_next_call)
      .def("set_groups",
           [](EngineCore& engine, std::vector<Hyperparameters> groups) {
             engine.groups() = std::move(groups);
           })
      .def("set_host_terms", &EngineCore::set_host_terms)
      .def("report_state_dict", &EngineCore::report_state_dict)
      .def("rebind", &EngineCore::rebind)
      .def("add_gradient", &EngineCore::add_gradient, nb::arg("tensor"), nb::arg("gradient"),
           nb::arg("given"), WithoutGil())
      .def("unfreeze", &EngineCore::unfreeze)
      .def("pass_over", &EngineCore::pass_over)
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
      .def("report_fault", &EngineCore::report_fault)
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
