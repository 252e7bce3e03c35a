// Saving and loading an engine. Both are collective, and an error on one rank is an error on all.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/reader.h"
#include "engine/state/checkpointable.h"

namespace shardwise::checkpoint {

/// A tensor that the host holds, in any dtype.
struct FrontendArray {
  std::string name;
  /// An ElementType's name.
  std::string dtype;
  Shape shape;
  TensorView memory;
};

/// What the engine does not know of the model.
struct Model {
  /// The tensors that are in no group, as they are now: a model may have replaced its buffers.
  /// Ranks may differ in these. Rank 0's are saved.
  std::vector<FrontendArray> untrained;
  /// For tensors that the plain model knows by anything but just their own name.
  std::map<std::string, std::vector<std::string>> exported_as = {};
};

/// Each rank may add `attachments`, under names that no other rank uses. Unless this returns, the
/// checkpoint that was in `folder` stays there.
void save(Checkpointable& engine, const Path& folder, const Model& model,
          const std::vector<FrontendArray>& attachments);

/// The host's share of a load. Each returns what went wrong on this rank, or nothing.
struct FrontendLoad {
  /// Verifies all that `restore` could need, and changes nothing.
  std::function<std::string(Reader&)> check;
  /// Runs once the engine is restored.
  std::function<std::string(Reader&)> restore;
};

/// After an InvalidInput, nothing has changed. If a file fails once it has been verified, the
/// engine refuses to go on until a load succeeds.
void load(Checkpointable& engine, const Path& folder, const Model& model,
          const FrontendLoad& frontend);

}  // namespace shardwise::checkpoint
