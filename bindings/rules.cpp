#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>

#include "bindings.h"
#include "compress/kinds.h"
#include "engine/core.h"
#include "engine/update/standalone.h"
#include "muon/muon_updater.h"
#include "util/lists.h"

namespace shardwise::bindings {
namespace {

using Counts = std::vector<std::int64_t>;

template <class Kind>
std::vector<std::string_view> setting_names(const Kind& kind) {
  return mapped(kind.settings, &Setting::name);
}

std::vector<std::vector<bool>> state_in_use(const RuleKind& kind,
                                            const std::vector<Hyperparameters>& groups) {
  std::vector<std::vector<bool>> all;
  for (const Settings& settings : kind.resolve(groups)) {
    const StateMask mask = kind.state_in_use(settings);
    std::vector<bool>& used = all.emplace_back();
    for (std::size_t i = 0; i < kind.state.size(); ++i) used.push_back(mask[i]);
  }
  return all;
}

/// Takes flat lists, since with thousands of small tensors Python objects cost more than the maths.
/// For each parameter, `arrays` has its weight, gradient, master and state, and `counts` its group
/// and its step counts. Returns the new updates and syncs.
template <class Step>
std::pair<Counts, Counts> step_with(const RuleKind& kind, const nb::list& arrays,
                                    const Counts& counts, const Step& take_step) {
  std::vector<StandaloneTensor> tensors(counts.size() / 4);
  if (arrays.size() != tensors.size() * (3 + kind.state.size())) {
    throw Error("the arrays of a step do not match its counts");
  }
  auto array = arrays.begin();
  const auto next_array = [&] { return borrow_tensor(*array++); };
  const std::int64_t* count = counts.data();
  for (StandaloneTensor& tensor : tensors) {
    tensor = {static_cast<std::size_t>(count[0]), next_array(), next_array(), next_array(), {},
              {count[1], count[2], count[3]}};
    count += 4;
    tensor.state.resize(kind.state.size());
    std::ranges::generate(tensor.state, next_array);
  }
  {
    const nb::gil_scoped_release no_gil;
    take_step(tensors);
  }
  return {mapped(tensors, [](const StandaloneTensor& t) { return t.counts.updates; }),
          mapped(tensors, [](const StandaloneTensor& t) { return t.counts.syncs; })};
}

std::pair<Counts, Counts> step(const RuleKind& kind, const std::vector<Hyperparameters>& groups,
                               const nb::list& arrays, const Counts& counts, int threads) {
  return step_with(kind, arrays, counts,
                   [&](auto& tensors) { step_standalone(kind, groups, tensors, threads); });
}

std::pair<Counts, Counts> step_muon(const std::vector<Shape>& shapes,
                                    const muon::Orthogonalize& orthogonalize,
                                    const std::vector<Hyperparameters>& groups,
                                    const nb::list& arrays, const Counts& counts, int threads) {
  return step_with(RuleKind::named(Muon::kName), arrays, counts, [&](auto& tensors) {
    muon::step_standalone(groups, tensors, shapes, threads, orthogonalize);
  });
}

void bind_muon(nb::module_& module) {
  using muon::Matrix;
  nb::class_<Matrix>(module, "MuonMatrix")
      .def_ro("rows", &Matrix::rows)
      .def_ro("columns", &Matrix::columns)
      .def_ro("count", &Matrix::count)
      .def_ro("coefficients", &Matrix::coefficients)
      .def_ro("steps", &Matrix::steps)
      .def_ro("eps", &Matrix::eps)
      .def_ro("in_gram_form", &Matrix::in_gram_form)
      .def_ro("in_fp32", &Matrix::in_fp32)
      .def_ro("factor", &Matrix::factor);
  module.def("step_muon", &step_muon);
  module.def("check_muon_shapes",
             [](const std::map<std::string, Shape>& shapes, const Hyperparameters& group) {
               const Settings settings(Muon::kSettings, group);
               for (const auto& [who, shape] : shapes) muon::check_shape(who, shape, settings);
             });
}

}  // namespace

void bind_rules(nb::module_& module) {
  bind_muon(module);
  nb::class_<CompressedKind>(module, "CompressedRule")
      .def_static("named", &CompressedKind::find, nb::rv_policy::reference)
      .def_ro("name", &CompressedKind::name)
      .def_ro("state", &CompressedKind::state)
      .def_prop_ro("settings", &setting_names<CompressedKind>)
      .def("check", [](const CompressedKind& kind, const std::vector<Hyperparameters>& groups) {
        return kind.warning(kind.resolve(groups));
      });

  module.def(
      "set_momentum_mask",
      [](EngineCore& engine, std::size_t tensor, TensorView mask) {
        engine.context().table.set_momentum_mask(tensor, std::move(mask));
      },
      nb::arg("engine"), nb::arg("tensor"), nb::arg("mask").none());
  module.def("set_scalars", [](EngineCore& engine, Scalars scalars) {
    engine.updater().state().scalars() = std::move(scalars);
  });

  nb::class_<StepCounts>(module, "StepCounts")
      .def(nb::init<std::int64_t, std::int64_t, std::int64_t>(), nb::arg("updates"),
           nb::arg("steps"), nb::arg("syncs"))
      .def_ro("updates", &StepCounts::updates)
      .def_ro("steps", &StepCounts::steps)
      .def_ro("syncs", &StepCounts::syncs);

  nb::class_<RuleKind>(module, "Rule")
      .def_static("named", &RuleKind::named, nb::rv_policy::reference)
      .def_ro("name", &RuleKind::name)
      .def_ro("state", &RuleKind::state)
      .def_prop_ro("settings", &setting_names<RuleKind>)
      .def("state_in_use", &state_in_use, nb::arg("groups"))
      .def("step", &step, nb::arg("groups"), nb::arg("arrays"), nb::arg("counts"),
           nb::arg("threads"));
}

}  // namespace shardwise::bindings
