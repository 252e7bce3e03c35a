#include "bindings.h"
#include "custom/custom_updater.h"

namespace shardwise::bindings {
namespace {

/// This says which tensors a custom optimizer has here. Unlike hand_over, it changes no master.
struct Ownership {
  /// This many ranks, the first ones, own every tensor between them.
  int owners = 1;
  bool is_first_copy = false;
  /// This is this rank's number among those, over all pipeline stages.
  int number = 0;
  std::vector<bool> owned;
  std::vector<bool> elsewhere;
};

Ownership ownership_of(EngineCore& engine, std::size_t optimizer) {
  const OwnedState& state = CustomUpdater::of(engine, optimizer).state();
  const DeviceMesh& mesh = engine.context().plan.mesh;
  Ownership ownership;
  ownership.owners = state.is_replicated() ? 1 : mesh.shard_size;
  ownership.is_first_copy = state.is_first_copy(kMasterName);
  ownership.number = mesh.pp_rank() * mesh.shard_size + mesh.dp_rank();
  for (std::size_t tensor = 0; tensor < state.has_owner().size(); ++tensor) {
    ownership.owned.push_back(state.owns(tensor));
    ownership.elsewhere.push_back(state.is_elsewhere(tensor));
  }
  return ownership;
}

}  // namespace

void bind_custom(nb::module_& module) {
  using Handover = CustomUpdater::Handover;
  nb::class_<Handover>(module, "Handover")
      .def_ro("masters", &Handover::masters)
      .def_ro("gradients", &Handover::gradients)
      .def_ro("elsewhere", &Handover::elsewhere);

  nb::class_<Ownership>(module, "Ownership")
      .def_ro("owners", &Ownership::owners)
      .def_ro("is_first_copy", &Ownership::is_first_copy)
      .def_ro("number", &Ownership::number)
      .def_ro("owned", &Ownership::owned)
      .def_ro("elsewhere", &Ownership::elsewhere);
  module.def("ownership", &ownership_of);

  module.def(
      "custom_updater",
      [](std::string name, bool replicated, std::string description) {
        return CustomUpdater::factory({std::move(name), replicated, std::move(description)});
      },
      nb::arg("name"), nb::arg("replicated"), nb::arg("description"));

  nb::class_<CustomUpdater>(module, "CustomUpdater")
      .def_static("of", &CustomUpdater::of, nb::rv_policy::reference, nb::keep_alive<0, 1>())
      .def("hand_over", &CustomUpdater::hand_over, WithoutGil())
      .def("masters", &CustomUpdater::masters)
      .def("follow_shards", &CustomUpdater::follow_shards, WithoutGil())
      .def("rebind_master", &CustomUpdater::rebind_master)
      .def("finish_update", &CustomUpdater::finish_update, nb::arg("engine"), nb::arg("failure"),
           nb::arg("changes"), WithoutGil());
}

}  // namespace shardwise::bindings
