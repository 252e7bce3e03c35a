// A save may go on in the background once it has copied its values.
//
// It then needs neither the engine nor any rank's training thread, and has connections of its own.
// So a rank can wait for it at any point, alone, and it outlives its engine.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/format/file.h"
#include "engine/state/checkpointable.h"

namespace shardwise::checkpoint {

/// A save ends on these process groups.
struct SaveGroups {
  std::shared_ptr<Communicator> world;
  std::shared_ptr<Communicator> dp_group;
  std::shared_ptr<Communicator> pp_group;
};

/// Connects an engine's ranks a second time, when a save first needs that.
class BackgroundGroups {
 public:
  /// Collective. Connects these ranks of the job, in this order, sharing nothing with training.
  using Connect = std::function<std::shared_ptr<Communicator>(const std::vector<int>& members)>;

  BackgroundGroups(std::function<int()> rank_in_job, Connect connect)
      : rank_in_job_(std::move(rank_in_job)), connect_(std::move(connect)) {}

  /// Collective. Whoever meets a CommunicationError must empty the groups, to have them replaced.
  std::shared_ptr<SaveGroups> connected(EngineContext& context);

  /// A save that is running keeps the groups until its end.
  void disconnect() { groups_.reset(); }

 private:
  std::function<int()> rank_in_job_;
  Connect connect_;
  std::shared_ptr<SaveGroups> groups_;
};

/// The process keeps each of these until it has succeeded, or its error has been raised.
class BackgroundSave {
 public:
  /// `rest` must not refer to the engine.
  static std::shared_ptr<BackgroundSave> start(EngineContext& context, Path folder,
                                               std::function<void()> rest);

  /// The frontend must call this once, on a thread that the end of the process waits for. It
  /// reports a failure on stderr at once, since nobody may be left to raise it.
  void run();

  [[nodiscard]] bool ends_within(std::chrono::milliseconds time) const;

  /// Throws the save's error, if any, however often it is called.
  void wait();

  /// Is wait(), except that it does not throw an error that has been raised before.
  void close();

  /// Waits for the saves of this engine, and for other engines' to `folder`, and then has the
  /// rendezvous. That throws on all ranks if some rank has yet to raise the error of one.
  static ControlExchange rendezvous_after(EngineContext& context, const Path& folder,
                                          const ControlMessage& message, std::string error = "");

  /// Returns the errors that no call has raised, which must not go unnoticed at exit.
  static std::vector<std::string> unraised_errors();

 private:
  BackgroundSave(EngineContext& context, Path folder, std::function<void()> rest);

  /// This tells which engine is saving, without keeping its connections open.
  std::weak_ptr<Communicator> engine_world_;
  int rank_;
  Path folder_;
  std::function<void()> rest_;
  /// These two may be read once the save has ended.
  std::string error_;
  bool lost_ranks_ = false;
  std::promise<void> end_;
  std::shared_future<void> ended_ = end_.get_future();
};

}  // namespace shardwise::checkpoint
