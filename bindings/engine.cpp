#include <nanobind/stl/function.h>

#include "api/built_in.h"
#include "bindings.h"
#include "engine/core.h"
#include "engine/update/list_updater.h"
#include "muon/muon_updater.h"

namespace shardwise::bindings {

void bind_engine(nb::module_& module) {
  nb::class_<GradBucketer>(module, "GradBucketer")
      .def(
          "add",
          [](GradBucketer& grads, std::size_t tensor, TensorView gradient, bool exclusive) {
            grads.add(tensor, {std::move(gradient), exclusive});
          },
          nb::arg("tensor"), nb::arg("gradient"), nb::arg("exclusive"), WithoutGil())
      .def("add_duplicate", &GradBucketer::add_duplicate, WithoutGil())
      .def("add_zero", &GradBucketer::add_zero)
      .def("unfreeze", &GradBucketer::unfreeze)
      .def("mark_as_expert", &GradBucketer::mark_as_expert)
      .def("mark_unused", &GradBucketer::mark_unused)
      .def("finish_backward", &GradBucketer::finish_backward, WithoutGil())
      .def("set_sync", &GradBucketer::set_sync)
      .def("rescale", &GradBucketer::rescale, WithoutGil())
      .def("zero", &GradBucketer::zero, WithoutGil())
      .def("discard", &GradBucketer::discard, WithoutGil())
      .def("discard_all", &GradBucketer::discard_all, nb::arg("keep_zeros"), WithoutGil())
      .def("forget_consumed", &GradBucketer::forget_consumed)
      .def("consumed", &GradBucketer::consumed)
      .def("maybe_present", &GradBucketer::maybe_present)
      .def("has_gradients", &GradBucketer::has_gradients)
      .def("has_last_step",
           [](GradBucketer& grads) { return grads.last_step_scale().has_value(); });

  nb::class_<GradReader>(module, "GradReader")
      .def("norms", &GradReader::norms, WithoutGil())
      .def("gather", &GradReader::gather, WithoutGil())
      .def("clamp", &GradReader::clamp, WithoutGil())
      .def("overwrite", &GradReader::overwrite, WithoutGil());

  const nb::class_<UpdaterFactory> updater(module, "Updater");
  module.def("built_in_updater", &built_in_updater);
  module.def("muon_updater", &muon::updater);
  module.def("list_updater", &list_updater);

  nb::class_<StateReader>(module, "StateReader")
      .def("gather", &StateReader::gather, WithoutGil())
      .def("set_custom_state",
           [](StateReader& reader, const std::function<nb::bytes(std::size_t)>& source) {
             reader.set_custom_state([source](std::size_t optimizer) {
               const nb::gil_scoped_acquire gil;
               const nb::bytes bytes = source(optimizer);
               return std::string(bytes.c_str(), bytes.size());
             });
           })
      .def("custom_state", [](StateReader& reader, std::size_t optimizer, int owner) {
        const std::string bytes = [&] {
          const nb::gil_scoped_release others_run;
          return reader.custom_state(optimizer, owner);
        }();
        return nb::bytes(bytes.data(), bytes.size());
      });

  nb::enum_<Call>(module, "Call").value("step", Call::kStep).value("method", Call::kMethod);

  nb::enum_<StateDictUse>(module, "StateDictUse")
      .value("taken", StateDictUse::kTaken)
      .value("pickled", StateDictUse::kPickled);

  nb::class_<GradStatus>(module, "GradStatus")
      .def_ro("finite", &GradStatus::finite)
      .def_ro("has_gradient", &GradStatus::has_gradient)
      .def_ro("mean_loss", &GradStatus::mean_loss);

  nb::class_<ControlChannel>(module, "ControlChannel").def(nb::init<>());

  const nb::class_<Checkpointable> base(module, "Checkpointable");
  nb::class_<EngineCore, Checkpointable>(module, "Engine")
      .def(nb::init<const UpdaterFactory&, const std::vector<Parameter>&,
                    std::vector<Hyperparameters>, const Options&,
                    const std::shared_ptr<Communicator>&, Partition,
                    const std::vector<std::string>&, std::shared_ptr<ControlChannel>>(),
           nb::arg("updater"), nb::arg("parameters"), nb::arg("groups"), nb::arg("options"),
           nb::arg("ranks"), nb::arg("partition") = Partition{},
           nb::arg("frontend_signature") = std::vector<std::string>{},
           nb::arg("channel") = nb::none(), WithoutGil())
      .def("allocate_state", &EngineCore::allocate_state, WithoutGil())
      .def("add_group", &EngineCore::add_group, WithoutGil())
      .def("defer_error", [](EngineCore& e, const std::string& error) { e.errors().defer(error); })
      .def("report_gradient_error",
           [](EngineCore& e, const std::string& error) { e.errors().report_gradient_error(error); })
      .def("set_groups",
           [](EngineCore& e, const std::vector<Hyperparameters>& all) { e.groups() = all; })
      .def("rebind", [](EngineCore& e, std::size_t tensor,
                        const TensorView& weight) { e.context().table.rebind(tensor, weight); })
      .def("set_frontend_signature", &EngineCore::set_frontend_signature)
      .def("report_state_dict", &EngineCore::report_state_dict)
      .def("report_scaling", &EngineCore::report_scaling)
      .def_prop_ro("grads", &EngineCore::grads)
      .def_prop_ro("grad_reader", &EngineCore::grad_reader)
      .def_prop_ro("state_reader", &EngineCore::state_reader)
      .def_prop_ro("unsharder", &EngineCore::unsharder)
      .def("step", &EngineCore::step, nb::rv_policy::reference_internal, WithoutGil())
      .def("begin_step", &EngineCore::begin_step, WithoutGil())
      .def("present", [](EngineCore& engine) { return engine.current_step().present(); })
      .def("apply_step", &EngineCore::apply_step, nb::arg("optimizer") = nb::none(), WithoutGil())
      .def("finish_step", &EngineCore::finish_step)
      .def_prop_ro("last_step", &EngineCore::last_step, nb::rv_policy::reference_internal)
      .def("last_step_with_trust_ratios", &EngineCore::last_step_with_trust_ratios,
           nb::rv_policy::reference_internal, WithoutGil())
      .def("wait_for_weight", &EngineCore::wait_for_weight, WithoutGil())
      .def("update_weight", &EngineCore::update_weight, WithoutGil())
      .def("wait_for_weights", &EngineCore::wait_for_weights, WithoutGil())
      .def("full_parameters", &EngineCore::full_parameters, WithoutGil())
      .def("full_gradients", &EngineCore::full_gradients, WithoutGil())
      .def(
          "broadcast",
          [](EngineCore& e, const std::vector<TensorView>& tensors, int root) {
            e.errors().guarded([&] { e.context().broadcast_coalesced(tensors, root); });
          },
          nb::arg("tensors"), nb::arg("root"), WithoutGil())
      .def(
          "broadcast_as_weights",
          [](EngineCore& e, const FullTensors& full) { e.context().broadcast_as_weights(full); },
          WithoutGil())
      .def(
          "broadcast_tied_weights", [](EngineCore& e) { e.context().broadcast_tied_weights(); },
          WithoutGil())
      .def(
          "join_slices",
          [](EngineCore& e, std::size_t tensor, const TensorView& slice) {
            return e.errors().guarded([&] { return e.context().join_slices(tensor, slice); });
          },
          WithoutGil())
      .def("first_with_same_data",
           [](EngineCore& e, std::size_t tensor) {
             return e.context().table.first_with_same_data(tensor);
           })
      .def_prop_ro("loss_scale", &EngineCore::loss_scale)
      .def("memory", &EngineCore::memory)
      .def("describe", &EngineCore::describe);
}

}  // namespace shardwise::bindings
