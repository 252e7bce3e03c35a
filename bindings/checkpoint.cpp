#include "checkpoint/checkpoint.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/set.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "bindings.h"
#include "checkpoint/background.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/tools/export.h"
#include "checkpoint/tools/inspect.h"
#include "store/scratch_file.h"
#include "util/text.h"

namespace shardwise::bindings {
namespace {

using namespace checkpoint;  // NOLINT: all of this file is about it.

using Callback = std::function<std::string(Reader*)>;

/// Takes over the state of another library's gradient scaler.
void resume_loss_scale(Checkpointable& engine, double scale, std::int64_t clean_steps) {
  if (!std::isfinite(scale) || scale <= 0 || clean_steps < 0) {
    throw InvalidInput("its scale must be finite and above 0, and its count of steps at least 0");
  }
  engine.guard().restore({scale, engine.guard().state().credit, clean_steps, 0});
}

void read_into(Reader& reader, std::string_view key, const TensorView& host) {
  if (host.device != Device::kCpu || host.bytes() != reader.array(key).bytes()) {
    throw InvalidInput("an array must be read into host memory of its own size");
  }
  reader.read(key, 0, host);
}

void bind_reader(nb::module_& module) {
  nb::class_<Array>(module, "SavedArray")
      .def_prop_ro("dtype", [](const Array& array) { return array.type->name; })
      .def_ro("shape", &Array::shape);

  nb::class_<SavedTensor>(module, "SavedTensor")
      .def_ro("name", &SavedTensor::name)
      .def_ro("group", &SavedTensor::group)
      .def_ro("counts", &SavedTensor::counts)
      .def_ro("state", &SavedTensor::state);

  nb::class_<Manifest>(module, "Manifest")
      .def_ro("ranks", &Manifest::ranks)
      .def_ro("optimizer", &Manifest::optimizer)
      .def_ro("groups", &Manifest::groups)
      .def_ro("tensors", &Manifest::tensors)
      .def_ro("left_out", &Manifest::left_out);

  nb::class_<Reader>(module, "Checkpoint")
      .def(nb::init<const Path&>(), WithoutGil())
      .def_prop_ro("folder", &Reader::folder)
      .def_prop_ro("manifest", &Reader::manifest)
      .def("has", &Reader::has)
      .def("array", &Reader::array, nb::rv_policy::reference_internal)
      .def("checksums", &Reader::checksums)
      .def("verify", nb::overload_cast<std::string_view>(&Reader::verify), WithoutGil())
      .def("verify_all", &Reader::verify_all, WithoutGil())
      .def("read_into", &read_into, WithoutGil())
      .def("summary", &summary)
      .def("tensor_list", &tensor_list)
      .def("export_model", &export_model, nb::arg("file"), nb::arg("widen"),
           nb::arg("names") = nb::none(), WithoutGil());

  module.def("state_key", &state_key);
  module.def("attachment_key", &attachment_key);
  module.def("replace_file", &replace_file, WithoutGil());
  module.def("takes_writes_at_offsets", &takes_writes_at_offsets, WithoutGil());
}

void bind_safetensors(nb::module_& module) {
  nb::class_<Entry>(module, "FileEntry")
      .def("__init__",
           [](Entry* entry, std::string name, std::string_view dtype, Shape shape) {
             const ElementType& type = ElementType::named(dtype);
             if (type.code.empty()) {
               throw InvalidInput(concat("'", name, "' is ", dtype, ", which safetensors lacks"));
             }
             new (entry) Entry{std::move(name), &type, std::move(shape)};
           })
      .def_ro("name", &Entry::name)
      .def_prop_ro("dtype", [](const Entry& entry) { return entry.type->name; })
      .def_ro("shape", &Entry::shape)
      .def_ro("offset", &Entry::offset);

  nb::class_<File>(module, "SafetensorsFile")
      .def_static("open", &File::open)
      .def("entries",
           [](const File& file) {
             return parse_header(read_header(file, file.size()), file.size());
           })
      .def(
          "read_into",
          [](const File& file, std::int64_t offset, const TensorView& host) {
            file.read(offset,
                      {static_cast<char*>(host.data), static_cast<std::size_t>(host.bytes())});
          },
          WithoutGil());

  module.def("lay_out_file", [](std::vector<Entry> entries) {
    const std::string header = lay_out(entries);
    std::ranges::stable_sort(entries, {}, &Entry::offset);
    return std::pair(nb::bytes(header.data(), header.size()), std::move(entries));
  });
}

/// An exception in one of Python's exit handlers would leave the status at 0.
void exit_on_unraised_errors(int status, void* /*argument*/) {
  if (status != 0) return;
  const std::vector<std::string> errors = BackgroundSave::unraised_errors();
  if (errors.empty()) return;
  std::fputs(concat("shardwise: exiting with status 1, as ", errors.front(), "\n").c_str(), stderr);
  std::fflush(nullptr);
  std::_Exit(1);
}

void wait_interruptibly(BackgroundSave& save) {
  while (!save.ends_within(std::chrono::milliseconds(100))) {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  save.wait();
}

void bind_background(nb::module_& module) {
  nb::class_<BackgroundGroups>(module, "BackgroundGroups")
      .def(nb::init<std::function<int()>, BackgroundGroups::Connect>())
      .def("disconnect", &BackgroundGroups::disconnect);
  nb::class_<BackgroundSave>(module, "BackgroundSave")
      .def("run", &BackgroundSave::run, WithoutGil())
      .def("wait", &wait_interruptibly, WithoutGil())
      .def("close", &BackgroundSave::close, WithoutGil());
  module.def("start_save", &start_save, WithoutGil());
  ::on_exit(&exit_on_unraised_errors, nullptr);
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  bind_reader(module);
  bind_safetensors(module);

  nb::class_<FrontendArray>(module, "FrontendArray")
      .def(nb::init<std::string, std::string, Shape, TensorView>());
  nb::class_<Model>(module, "Model")
      .def(nb::init<std::vector<FrontendArray>, decltype(Model::exported_as),
                    decltype(Model::left_out)>());
  nb::class_<AttachedState>(module, "AttachedState")
      .def(nb::init<std::int64_t, decltype(AttachedState::keys)>());
  module.def("check_dtype", [](std::string_view name) { ElementType::named(name); });

  nb::class_<DeviceMesh>(module, "Place")
      .def_prop_ro("pp_stage", &DeviceMesh::pp_rank)
      .def_prop_ro("dp_size", &DeviceMesh::dp_size)
      .def_ro("tp_size", &DeviceMesh::tp_size)
      .def_ro("pp_size", &DeviceMesh::pp_size)
      .def_prop_ro("rank", &DeviceMesh::dp_rank)
      .def_prop_ro("is_first", [](const DeviceMesh& mesh) { return mesh.world_rank == 0; });
  module.def("place_of", [](Checkpointable& engine) { return engine.context().plan.mesh; });

  module.def("resume_loss_scale", &resume_loss_scale);
  module.def("save", &save, WithoutGil());
  bind_background(module);
  module.def(
      "load",
      [](Checkpointable& engine, const Path& folder, const Model& model, const Callback& check,
         const Callback& restore, const std::optional<AttachedStates>& attached) {
        // The reader goes by pointer, which Python gets as a reference rather than as a copy.
        load(engine, folder, model,
             {[&](Reader& reader) { return check(&reader); },
              [&](Reader& reader) { return restore(&reader); }, attached});
      },
      nb::arg("engine"), nb::arg("folder"), nb::arg("model"), nb::arg("check"), nb::arg("restore"),
      nb::arg("attached") = nb::none(), WithoutGil());
}

}  // namespace shardwise::bindings
