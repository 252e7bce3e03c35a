#include "comm/nodes.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <map>
#include <thread>

#include "comm/messages.h"
#include "util/digest.h"
#include "util/text.h"

namespace shardwise {
namespace {

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

/// Returns the cores in this process's affinity mask.
std::vector<int> allowed_cores() {
  std::vector<int> cores;
  cpu_set_t mask;
  const bool known = sched_getaffinity(0, sizeof(mask), &mask) == 0;
  const int limit = known ? CPU_SETSIZE : static_cast<int>(std::thread::hardware_concurrency());
  for (int core = 0; core < limit; ++core) {
    if (!known || CPU_ISSET(core, &mask)) cores.push_back(core);
  }
  return cores;
}

/// A container often sees all of the node's cores, but gets the time of a few.
int container_cores() {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    return static_cast<int>((quota + period - 1) / period);
  }
  return std::numeric_limits<int>::max();
}

/// torchrun's count includes the ranks outside this process group.
int launched_on_this_node() {
  const char* count = std::getenv("LOCAL_WORLD_SIZE");  // NOLINT(concurrency-mt-unsafe)
  return count == nullptr ? 1 : static_cast<int>(std::strtol(count, nullptr, 10));
}

struct Affinity {
  std::uint64_t node = 0;
  std::uint64_t cores = 0;

  bool operator==(const Affinity&) const = default;
};

}  // namespace

Nodes survey_nodes(Communicator& ranks) {
  const std::vector<int> cores = allowed_cores();
  const Affinity mine{digest(host_name()), digest(join(cores))};
  const std::vector<Affinity> affinities = gather_values(ranks, mine);

  std::map<std::uint64_t, int> ranks_on;
  int most = 0;
  for (const Affinity& other : affinities) most = std::max(most, ++ranks_on[other.node]);

  const int neighbours = std::max(ranks_on[mine.node], launched_on_this_node());
  const int on_node =
      std::min(static_cast<int>(std::thread::hardware_concurrency()), container_cores());
  const auto in_mask = static_cast<int>(cores.size() / std::ranges::count(affinities, mine));
  return {
      .count = static_cast<int>(ranks_on.size()),
      .most_ranks_on_one = most,
      .cores_for_this_rank = std::max(1, std::min(in_mask, on_node / neighbours)),
  };
}

}  // namespace shardwise
