#include "units.h"

#include "comm/wait.h"
#include "engine/core.h"

namespace shardwise::bindings {
namespace {

using Units = std::vector<std::size_t>;

/// Adapts shardwise._model.stage3.memory.UnitMemory, for the time of one call. An engine that kept it
/// would be part of a cycle that Python's collector cannot see.
class PythonUnitMemory final : public UnitMemory {
 public:
  explicit PythonUnitMemory(nb::handle memory) : host_(memory) {}

  std::vector<TensorView> memory(std::size_t unit) override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::vector<TensorView>>(host_.attr("memory")(unit));
  }

  void release(std::size_t unit) override {
    const nb::gil_scoped_acquire gil;
    host_.attr("release")(unit);
  }

  void set_readable(std::size_t unit, bool readable) override {
    const nb::gil_scoped_acquire gil;
    host_.attr("set_readable")(unit, readable);
  }

 private:
  nb::handle host_;
};

void bind_partition(nb::module_& module) {
  using Index = std::optional<std::size_t>;
  nb::class_<Unit>(module, "Unit")
      .def(nb::init<std::string, Index, Units>(), nb::arg("name"), nb::arg("parent").none(),
           nb::arg("tensors"));
  nb::class_<TiedWeight>(module, "TiedWeight")
      .def(nb::init<std::vector<int>, Index>(), nb::arg("pp_stages"), nb::arg("tensor").none());
  nb::class_<Partition>(module, "Partition")
      .def(nb::init<std::vector<Unit>, int, std::vector<TiedWeight>>());
}

/// Does one rank's planning, for a model that need not exist.
std::size_t count_buckets(const std::vector<std::int64_t>& sizes, int ranks) {
  std::vector<Parameter> model;
  model.reserve(sizes.size());
  for (const std::int64_t size : sizes) {
    model.push_back({std::to_string(model.size()), {size}, {nullptr, size, DType::kBFloat16}});
  }
  const Plan plan = Plan::resolve({}, false, model, 0, ranks, {});
  TensorTable table(plan);
  table.register_parameters(model);
  return table.buckets().size();
}

std::string_view name_of(EngineCore& engine, std::size_t unit) {
  return engine.context().partition.units.at(unit).name;
}

void enter_forward(EngineCore& engine, nb::handle memory, std::size_t unit, bool recomputing) {
  PythonUnitMemory memory(memory);
  const CurrentCall call("forward", name_of(engine, unit));
  engine.guarded([&] { engine.unsharder().enter_forward(unit, recomputing, memory); });
}

// This and close_units run while an error is on its way up, which they must not replace.
Units leave_forward(EngineCore& engine, nb::handle memory, std::size_t unit,
                    bool expects_backward) {
  PythonUnitMemory memory(memory);
  return engine.unsharder().leave_forward(unit, expects_backward, memory);
}

void close_units(EngineCore& engine, nb::handle memory, const Units& units) {
  PythonUnitMemory memory(memory);
  engine.unsharder().close(units, memory);
}

void enter_backward(EngineCore& engine, nb::handle memory, std::size_t unit,
                    const Units& enclosing) {
  PythonUnitMemory memory(memory);
  const CurrentCall call("backward", name_of(engine, unit));
  engine.guarded([&] { engine.unsharder().enter_backward(unit, enclosing, memory); });
}

void release_idle_units(EngineCore& engine, nb::handle memory) {
  PythonUnitMemory memory(memory);
  engine.unsharder().release_idle(memory);
}

void open_units(EngineCore& engine, nb::handle memory, const Units& units) {
  PythonUnitMemory memory(memory);
  engine.open_units(units, memory);
}

void keep_units(EngineCore& engine, nb::handle memory, const Units& units) {
  PythonUnitMemory memory(memory);
  engine.keep_units(units, memory);
}

}  // namespace

void bind_units(nb::module_& module) {
  bind_partition(module);
  module.def("count_buckets", &count_buckets, nb::arg("sizes"), nb::arg("ranks"));
  module.def("enter_forward", &enter_forward, WithoutGil());
  module.def("leave_forward", &leave_forward, WithoutGil());
  module.def("enter_backward", &enter_backward, WithoutGil());
  module.def("release_idle_units", &release_idle_units, WithoutGil());
  module.def("open_units", &open_units, WithoutGil());
  module.def("keep_units", &keep_units, WithoutGil());
  module.def("close_units", &close_units, WithoutGil());
}

}  // namespace shardwise::bindings
