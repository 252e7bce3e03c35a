#include "checkpoint/background.h"

#include <pthread.h>

#include <cstdio>
#include <mutex>
#include <utility>

#include "comm/messages.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

/// Every error of a save in the background has these words.
constexpr std::string_view kFailed = " with wait=False failed: ";

/// This has the saves that are running, or whose errors have yet to be raised.
class OpenSaves {
 public:
  /// It is never destroyed, since it is read at exit. A forked child starts with an empty one.
  static OpenSaves& of_process() {
    static OpenSaves* saves = [] {
      ::pthread_atfork(nullptr, nullptr, [] { saves = new OpenSaves; });
      return new OpenSaves;
    }();
    return *saves;
  }

  void add(std::shared_ptr<BackgroundSave> save) {
    const std::scoped_lock lock(mutex_);
    saves_.push_back(std::move(save));
  }

  /// Returns whether it was here.
  bool remove(const BackgroundSave* save) {
    const std::scoped_lock lock(mutex_);
    return std::erase_if(saves_, [&](const auto& open) { return open.get() == save; }) > 0;
  }

  std::vector<std::shared_ptr<BackgroundSave>> all() {
    const std::scoped_lock lock(mutex_);
    return saves_;
  }

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<BackgroundSave>> saves_;
};

}  // namespace

std::shared_ptr<SaveGroups> BackgroundGroups::connected(EngineContext& context) {
  const bool lacks_groups = groups_ == nullptr || groups_->world == nullptr;
  if (!any_of_ranks(*context.world, {lacks_groups}).front()) return groups_;
  const std::shared_ptr<Communicator> world =
      context.world->size() == 1 ? single_rank()
                                 : connect_(gather_values(*context.world, rank_in_job_()));
  const DeviceMesh& mesh = context.plan.mesh;
  groups_ = std::make_shared<SaveGroups>(
      SaveGroups{world, subgroup(world, mesh.group(kDp)), subgroup(world, mesh.group(kPp))});
  return groups_;
}

BackgroundSave::BackgroundSave(EngineContext& context, Path folder, std::function<void()> rest)
    : engine_world_(context.world),
      rank_(context.world->rank()),
      folder_(std::move(folder)),
      rest_(std::move(rest)) {}

std::shared_ptr<BackgroundSave> BackgroundSave::start(EngineContext& context, Path folder,
                                                      std::function<void()> rest) {
  std::shared_ptr<BackgroundSave> save(
      new BackgroundSave(context, std::move(folder), std::move(rest)));
  OpenSaves::of_process().add(save);
  return save;
}

void BackgroundSave::run() {
  try {
    // The copy and the folder's lock go with the function, before anyone hears of the end.
    std::exchange(rest_, nullptr)();
    OpenSaves::of_process().remove(this);
  } catch (const std::exception& error) {
    error_ = concat("the save to ", in_quotes(folder_), kFailed, error.what());
    lost_ranks_ = dynamic_cast<const CommunicationError*>(&error) != nullptr;
    std::fputs(concat("shardwise: rank ", rank_, ": ", error_, "\n").c_str(), stderr);
  }
  end_.set_value();
}

bool BackgroundSave::ends_within(std::chrono::milliseconds time) const {
  return ended_.wait_for(time) == std::future_status::ready;
}

void BackgroundSave::wait() {
  ended_.wait();
  if (error_.empty()) return;
  OpenSaves::of_process().remove(this);
  if (lost_ranks_) throw CommunicationError(error_);
  throw InvalidInput(error_);
}

void BackgroundSave::close() {
  ended_.wait();
  if (OpenSaves::of_process().remove(this)) wait();
}

ControlExchange BackgroundSave::rendezvous_after(EngineContext& context, const Path& folder,
                                                 const ControlMessage& message, std::string error) {
  std::shared_ptr<BackgroundSave> failed;
  for (const std::shared_ptr<BackgroundSave>& save : OpenSaves::of_process().all()) {
    std::error_code missing;
    const bool is_own = save->engine_world_.lock() == context.world;
    if (!is_own && !std::filesystem::equivalent(save->folder_, folder, missing)) continue;
    save->ended_.wait();
    if (failed == nullptr && !save->error_.empty()) failed = save;
  }
  // Some ranks may have raised it in wait(), so the others cannot just throw.
  if (failed) context.coordinator.errors().defer(failed->error_);
  try {
    return context.coordinator.rendezvous(message, std::move(error));
  } catch (const InvalidInput& raised) {
    // If another error came first, this one is left for the next call.
    const bool is_raised = std::string_view(raised.what()).find(kFailed) != std::string_view::npos;
    if (is_raised) OpenSaves::of_process().remove(failed.get());
    throw;
  }
}

std::vector<std::string> BackgroundSave::unraised_errors() {
  std::vector<std::string> errors;
  for (const std::shared_ptr<BackgroundSave>& save : OpenSaves::of_process().all()) {
    if (!save->ends_within({})) {
      errors.push_back(concat("the save to ", in_quotes(save->folder_), kFailed,
                              "the process did not wait for it"));
    } else if (!save->error_.empty()) {
      errors.push_back(save->error_);
    }
  }
  return errors;
}

}  // namespace shardwise::checkpoint
