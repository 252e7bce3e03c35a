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
  ownership.is_first_copy = state.is_first_owner();
  ownership.number = mesh.pp_rank() * mesh.shard_size + mesh.dp_rank();
  for (std::size_t tensor = 0; tensor < state.has_owner().size(); ++tensor) {
    ownership.owned.push_back(state.owns(tensor));
    ownership.elsewhere.push_back(state.is_elsewhere(tensor));
  }
  return ownership;
}

// PyTorch gives the address of a storage as a number.
const void* pointer_to(std::uintptr_t address) {
  return reinterpret_cast<const void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void bind_store(nb::module_& module) {
  module.attr("LEAST_RESIDENT_BYTES") = MappedStore::kLeastLimit;
  module.attr("RESIDENT_ARRAYS") = MappedStore::kResidentArrays;
  module.attr("SMALLEST_MAPPED_ARRAY") = MappedStore::kSmallestArray;
  nb::class_<MappedStore>(module, "MappedStore")
      .def("require_room", &MappedStore::require_room)
      .def("copy_of", &MappedStore::copy_of, WithoutGil())
      .def("holds", [](const MappedStore& store,
                       std::uintptr_t address) { return store.holds(pointer_to(address)); })
      .def(
          "use",
          [](MappedStore& store, const std::vector<std::uintptr_t>& addresses) {
            store.use(mapped(addresses, pointer_to));
            store.require_intact();
          },
          WithoutGil())
      .def(
          "evict_all",
          [](MappedStore& store) {
            store.evict_all();
            store.require_intact();
          },
          WithoutGil())
      .def("resident_bytes", &MappedStore::resident_bytes);
}

}  // namespace

void bind_custom(nb::module_& module) {
  using Handover = CustomUpdater::Handover;
  nb::class_<Handover>(module, "Handover")
      .def_ro("masters", &Handover::masters)
      .def_ro("gradients", &Handover::gradients)
      .def_ro("elsewhere", &Handover::elsewhere)
      .def_ro("in_flight", &Handover::in_flight);

  nb::class_<Ownership>(module, "Ownership")
      .def_ro("owners", &Ownership::owners)
      .def_ro("is_first_copy", &Ownership::is_first_copy)
      .def_ro("number", &Ownership::number)
      .def_ro("owned", &Ownership::owned)
      .def_ro("elsewhere", &Ownership::elsewhere);
  module.def("ownership", &ownership_of);

  nb::class_<TensorCost>(module, "TensorCost")
      .def(nb::init<std::int64_t, std::int64_t>(), nb::arg("work"), nb::arg("bytes"))
      .def_ro("work", &TensorCost::work)
      .def_ro("bytes", &TensorCost::bytes);
  const nb::class_<OwnedState::Assignment> assignment(module, "Assignment");
  bind_store(module);

  module.def(
      "custom_updater",
      [](std::string name, bool replicated, std::string description, OwnedState::Costs costs,
         bool waits_at_first_use, std::int64_t least_resident) {
        return CustomUpdater::factory({std::move(name), replicated, std::move(description),
                                       std::move(costs), waits_at_first_use, least_resident});
      },
      nb::arg("name"), nb::arg("replicated"), nb::arg("description"), nb::arg("costs"),
      nb::arg("waits_at_first_use"), nb::arg("least_resident"));

  nb::class_<CustomUpdater>(module, "CustomUpdater")
      .def_static("of", &CustomUpdater::of, nb::rv_policy::reference, nb::keep_alive<0, 1>())
      .def("hand_over", &CustomUpdater::hand_over, WithoutGil())
      .def("wait_for_gradient", &CustomUpdater::wait_for_gradient, WithoutGil())
      .def("wait_for_gradients", &CustomUpdater::wait_for_gradients, WithoutGil())
      .def("masters", &CustomUpdater::masters)
      .def("store",
           [](CustomUpdater& custom) {
             const std::shared_ptr<MappedStore>& store = custom.state().store();
             return store ? std::optional(store) : std::nullopt;
           })
      .def("moves", [](CustomUpdater& custom) { return custom.state().moves(); })
      .def("move_owners",
           [](CustomUpdater& custom, const OwnedState::Moves& moves) {
             return custom.state().move_owners(moves);
           })
      .def("undo", [](CustomUpdater& custom,
                      const OwnedState::Assignment& before) { custom.state().undo(before); })
      .def("follow_shards", &CustomUpdater::follow_shards, WithoutGil())
      .def("rebind_master", &CustomUpdater::rebind_master)
      .def("finish_update", &CustomUpdater::finish_update, nb::arg("engine"), nb::arg("failure"),
           nb::arg("changes"), WithoutGil());
}

}  // namespace shardwise::bindings
