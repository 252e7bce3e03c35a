// A save is killed at each of its system calls in turn. Nothing reaches a file between two of them,
// so these are all the states that a crash can leave.
#include <gmock/gmock.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <functional>
#include <set>

#include "support/scratch_folder.h"
#include "support/toy_model.h"

namespace shardwise::test {
namespace {

using Path = std::filesystem::path;
using SystemCall = __ptrace_syscall_info;

/// Runs `work` in a child, which is killed once `go_on` says no to a call that it is about to make.
/// Returns whether the child got to the end.
bool trace(const std::function<void()>& work,
           const std::function<bool(pid_t, const SystemCall&)>& go_on) {
  const pid_t child = ::fork();
  if (child == 0) {
    if (::ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) != 0) ::_exit(1);
    ::raise(SIGSTOP);
    try {
      work();
    } catch (...) {
      ::_exit(1);
    }
    ::_exit(0);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  ::ptrace(PTRACE_SETOPTIONS, child, nullptr, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL);
  while (WIFSTOPPED(status)) {
    SystemCall call{};
    ::ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof call, &call);
    if (call.op == PTRACE_SYSCALL_INFO_ENTRY && !go_on(child, call)) {
      ::kill(child, SIGKILL);
    } else {
      ::ptrace(PTRACE_SYSCALL, child, nullptr, nullptr);
    }
    ::waitpid(child, &status, 0);
  }
  return WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

/// An allocator makes more of these in one run than in the next, so counting them would skip
/// states.
bool is_for_memory(const SystemCall& call) {
  const std::set<std::uint64_t> calls = {SYS_brk,      SYS_madvise, SYS_mmap,
                                         SYS_mprotect, SYS_mremap,  SYS_munmap};
  return calls.contains(call.entry.nr);
}

class CheckpointCrash : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!trace([] {}, [](pid_t, const SystemCall&) { return true; })) {
      GTEST_SKIP() << "this system does not allow ptrace";
    }
  }

  ScratchFolder folder_;
  ToyTensors tensors_ = awkward_tensors({DType::kBFloat16, DType::kFloat32});
  ToyModel model_{tensors_};
  Engine engine_{"adamw", model_.parameters(), {{}, {}}, {.threads = 1}};
};

TEST_F(CheckpointCrash, TheOldOrTheNewCheckpointLoads) {
  std::set<std::string> seen;
  bool finished = false;
  for (int calls = 0; !finished; ++calls) {
    ASSERT_LT(calls, 10'000) << "the save never ended";
    // This also shows that a save copes with what the last crash left, and clears it away.
    engine_.save(folder_.path(), "old");
    ASSERT_EQ(std::distance(std::filesystem::directory_iterator(folder_.path()), {}), 2);
    std::map<std::string, Bits> expected = {{"old", bits_of(engine_.full_parameters())}};
    model_.backward(engine_, calls);
    engine_.step();
    expected["new"] = bits_of(engine_.full_parameters());

    int left = calls;
    finished =
        trace([&] { engine_.save(folder_.path(), "new"); },
              [&](pid_t, const SystemCall& call) { return is_for_memory(call) || left-- > 0; });

    const std::string which = engine_.load(folder_.path());
    ASSERT_TRUE(bits_of(engine_.full_parameters()) == expected.at(which)) << "at call " << calls;
    if (!finished) seen.insert(which);
    ASSERT_TRUE(!finished || which == "new");
  }
  EXPECT_THAT(seen, ::testing::ElementsAre("new", "old"));
}

// A kill cannot show this, since the page cache outlives it. A power cut would.
TEST_F(CheckpointCrash, EachStepIsOnTheDiskBeforeTheNextBegins) {
  const Path inner = folder_.path() / "inner";
  std::vector<std::string> syncs;
  const auto record = [&](pid_t child, const SystemCall& call) {
    if (call.entry.nr != SYS_fsync) return true;
    const Path link =
        Path("/proc") / std::to_string(child) / "fd" / std::to_string(call.entry.args[0]);
    const Path synced = std::filesystem::read_symlink(link);
    std::set<std::string> names;
    for (const auto& file : std::filesystem::directory_iterator(inner)) {
      names.insert(file.path().filename().replace_extension());
    }
    std::string& line = syncs.emplace_back(std::filesystem::relative(synced, inner).string() + ":");
    for (const std::string& name : names) line += " " + name;
    return true;
  };
  const auto save_twice = [&] {
    engine_.save(inner);
    engine_.save(inner);
  };
  ASSERT_TRUE(trace(save_twice, record));

  // What was synced, and the files at that moment, less their last extension.
  const std::vector<std::string> expected = {
      "..:",
      "save.lock: save",
      ".: save",
      "save1-rank0.safetensors: save save1-rank0",
      ".: save save1-rank0",
      "manifest.json.new: manifest.json save save1-rank0",
      ".: manifest save save1-rank0",
      "save.lock: manifest save save1-rank0",
      ".: manifest save save1-rank0",
      "save2-rank0.safetensors: manifest save save1-rank0 save2-rank0",
      ".: manifest save save1-rank0 save2-rank0",
      "manifest.json.new: manifest manifest.json save save1-rank0 save2-rank0",
      ".: manifest save save1-rank0 save2-rank0",
  };
  EXPECT_EQ(syncs, expected);
}

}  // namespace
}  // namespace shardwise::test
