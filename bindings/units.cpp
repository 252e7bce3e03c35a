#include "units.h"

#include "comm/wait.h"
#include "engine/core.h"

namespace shardwise::bindings {
namespace {

using Units = std::vector<std::size_t>;

/// Adapts shardwise._model.stage3.memory.UnitMemory, for the time of one call. An engine that kept it
/// would be part of a cycle that Python's collector cannot see.
class PythonHost final : public UnitHost {
 public:
  explicit PythonHost(nb::handle host) : host_(host) {}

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
      .def(nb::init<std::vector<int>, Index>(), nb::arg("stages"), nb::arg("tensor").none());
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
  table.enrol(model);
  return table.buckets().size();
}

std::string_view name_of(EngineCore& engine, std::size_t unit) {
  return engine.workspace().partition.units.at(unit).name;
}

void enter_forward(EngineCore& engine, nb::handle memory, std::size_t unit, bool recomputing) {
  PythonHost host(memory);
  const CurrentCall call("forward", name_of(engine, unit));
  engine.guarded([&] { engine.gatherer().enter_forward(unit, recomputing, host); });
}

// This and close_units run while an error is on its way up, which they must not replace.
Units leave_forward(EngineCore& engine, nb::handle memory, std::size_t unit,
                    bool expects_backward) {
  PythonHost host(memory);
  return engine.gatherer().leave_forward(unit, expects_backward, host);
}

void close_units(EngineCore& engine, nb::handle memory, const Units& units) {
  PythonHost host(memory);
  engine.gatherer().close(units, host);
}

void enter_backward(EngineCore& engine, nb::handle memory, std::size_t unit,
                    const Units& enclosing) {
  PythonHost host(memory);
  const CurrentCall call("backward", name_of(engine, unit));
  engine.guarded([&] { engine.gatherer().enter_backward(unit, enclosing, host); });
}

void release_idle_units(EngineCore& engine, nb::handle memory) {
  PythonHost host(memory);
  engine.gatherer().release_idle(host);
}

void open_units(EngineCore& engine, nb::handle memory, const Units& units) {
  PythonHost host(memory);
  engine.open_units(units, host);
}

void keep_units(EngineCore& engine, nb::handle memory, const Units& units) {
  PythonHost host(memory);
  engine.keep_units(units, host);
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
