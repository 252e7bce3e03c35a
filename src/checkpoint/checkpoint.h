// Saving and loading are collective, and an error on one rank is an error on all.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/reader.h"
#include "engine/state/checkpointable.h"

namespace shardwise::checkpoint {

/// The frontend holds this tensor, which may have any dtype.
struct FrontendArray {
  std::string name;
  /// This is an ElementType's name.
  std::string dtype;
  Shape shape;
  TensorView memory;
};

/// The frontend fills in what the engine does not know of the model.
struct Model {
  /// These tensors are in no parameter group. They are passed anew, since a model may replace its
  /// buffers. Ranks may differ in them, and rank 0's are saved.
  std::vector<FrontendArray> untrained;
  /// This has the plain model's names for a tensor, where those are not just its own.
  std::map<std::string, std::vector<std::string>> exported_as = {};
  /// These tensors, the engine's or untrained ones, are neither saved nor loaded.
  std::set<std::string> left_out = {};
};

/// Each rank may add `attachments`, under names that no other rank uses. Unless this returns, the
/// checkpoint that was in `folder` stays there.
void save(Checkpointable& engine, const Path& folder, const Model& model,
          const std::vector<FrontendArray>& attachments);

class BackgroundGroups;
class BackgroundSave;

/// Does what save() does up to the point where this rank's share has been copied to host memory,
/// and returns the rest. Nothing that is passed here has to outlast the call.
std::shared_ptr<BackgroundSave> start_save(Checkpointable& engine, const Path& folder,
                                           const Model& model,
                                           const std::vector<FrontendArray>& attachments,
                                           BackgroundGroups& groups);

/// This is a tensor's state, saved as attachments by a custom optimizer that is built in by now.
struct AttachedState {
  std::int64_t updates = 0;
  /// This has the key of each array, which must be fp32 and have the tensor's shape.
  std::map<std::string, std::string, std::less<>> keys;
};

/// This is indexed by the tensor's name.
using AttachedStates = std::map<std::string, AttachedState, std::less<>>;

/// The frontend takes part in a load through these. Each returns this rank's error, if any.
struct FrontendLoad {
  /// Verifies all that `restore` could need, and changes nothing.
  std::function<std::string(Reader&)> check;
  /// Runs once the engine is restored.
  std::function<std::string(Reader&)> restore;
  /// With this the state is read from there, and only `restore` changes the groups' settings.
  std::optional<AttachedStates> attached = {};
};

/// After an InvalidInput, nothing has changed. If a file fails once it has been verified, the
/// engine refuses to go on until a load succeeds.
void load(Checkpointable& engine, const Path& folder, const Model& model,
          const FrontendLoad& frontend);

}  // namespace shardwise::checkpoint
