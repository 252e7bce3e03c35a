#include <nanobind/stl/function.h>
#include <nanobind/stl/set.h>

#include "bindings.h"
#include "checkpoint/local_state.h"
#include "engine/state/state_edits.h"

namespace shardwise::bindings {

void bind_state(nb::module_& module) {
  using Guard = OverflowGuard::State;
  nb::class_<Guard>(module, "GuardState")
      .def(nb::init<double, std::int64_t, std::int64_t, std::int64_t>(), nb::arg("scale"),
           nb::arg("credit"), nb::arg("clean_in_a_row"), nb::arg("skipped_in_a_row"))
      .def_ro("scale", &Guard::scale)
      .def_ro("credit", &Guard::credit)
      .def_ro("clean_in_a_row", &Guard::clean_in_a_row)
      .def_ro("skipped_in_a_row", &Guard::skipped_in_a_row);

  nb::class_<TensorState>(module, "TensorState")
      .def(nb::init<StepCounts, decltype(TensorState::arrays)>())
      .def_ro("counts", &TensorState::counts)
      .def_ro("arrays", &TensorState::arrays);

  using Names = std::set<std::string>;
  nb::class_<LocalState>(module, "LocalState")
      .def(nb::init<std::string, TensorStates, Guard, Scalars, std::string, Names, Names>())
      .def_ro("layout", &LocalState::layout)
      .def_ro("tensors", &LocalState::tensors)
      .def_ro("guard", &LocalState::guard)
      .def_ro("scalars", &LocalState::scalars)
      .def_ro("signature", &LocalState::signature)
      .def_ro("trained", &LocalState::trained)
      .def_ro("elsewhere", &LocalState::elsewhere);

  nb::class_<StateEdit>(module, "StateEdit")
      .def(nb::init<std::size_t, bool, std::optional<std::int64_t>, decltype(StateEdit::values),
                    decltype(StateEdit::factors)>(),
           nb::arg("tensor"), nb::arg("reset"), nb::arg("updates").none(), nb::arg("values"),
           nb::arg("factors"));

  nb::class_<TensorOutline>(module, "TensorOutline")
      .def_ro("counts", &TensorOutline::counts)
      .def_ro("arrays", &TensorOutline::arrays)
      .def_ro("is_placed", &TensorOutline::is_placed);

  module.def("local_state", &local_state);
  module.def("restore_local_state", &restore_local_state, WithoutGil());
  module.def("discard_state", [](Checkpointable& engine) {
    for (OptimizerState* state : engine.all_state()) state->discard();
  });
  module.def("is_exchange_error",
             [](const std::string& array) { return is_exchange_error(array); });
  module.def("state_outline", &state_outline);
  module.def("edit_state", &edit_state, WithoutGil());
  module.def("adopt_state", &adopt_state, nb::arg("engine"), nb::arg("states"),
             nb::arg("keep_masters"), WithoutGil());
  module.def("adopt_masters", &adopt_masters, WithoutGil());
  module.def("read_masters", &read_masters, WithoutGil());
}

}  // namespace shardwise::bindings
