#include "bindings.h"
#include "custom/custom_updater.h"

namespace shardwise::bindings {

void bind_custom(nb::module_& module) {
  using Handover = CustomUpdater::Handover;
  nb::class_<Handover>(module, "Handover")
      .def_ro("masters", &Handover::masters)
      .def_ro("gradients", &Handover::gradients)
      .def_ro("elsewhere", &Handover::elsewhere);

  module.def(
      "custom_updater",
      [](std::string name, bool replicated, std::string description) {
        return CustomUpdater::factory({std::move(name), replicated, std::move(description)});
      },
      nb::arg("name"), nb::arg("replicated"), nb::arg("description"));
  module.def(
      "hand_over", [](EngineCore& engine) { return CustomUpdater::of(engine).hand_over(); },
      WithoutGil());
  module.def("masters", [](EngineCore& engine) { return CustomUpdater::of(engine).masters(); });
  module.def(
      "follow_shards", [](EngineCore& engine) { CustomUpdater::of(engine).follow_shards(); },
      WithoutGil());
  module.def("rebind_master", [](EngineCore& engine, std::size_t tensor, TensorView master) {
    CustomUpdater::of(engine).rebind_master(tensor, std::move(master));
  });
  module.def("finish_update", &CustomUpdater::finish_update, nb::arg("engine"), nb::arg("failure"),
             nb::arg("changes"), WithoutGil());
}

}  // namespace shardwise::bindings
