// Chooses a call's back end and algorithm, from nothing that can differ between ranks.
#ifndef ALLFOLD_CORE_ROUTING_ROUTING_H_
#define ALLFOLD_CORE_ROUTING_ROUTING_H_

#include <cstdint>
#include <string>
#include <vector>

#include "core/call/call.h"
#include "core/config/settings.h"
#include "core/routing/switch_points.h"
#include "core/routing/topology.h"

namespace allfold {

inline constexpr int kBackendKindCount = 4;
inline constexpr int kAlgorithmCount = 6;

// "unknown" for a number out of range.
const char* BackendName(int backend);
const char* AlgorithmName(int algorithm);

// What routing needs to know of the ranks.
struct Situation {
  int world_size = 1;
  bool on_gpu = false;
  bool one_machine = true;
  bool shared_gpu = false;  // Whether any physical GPU carries several ranks.
  // Each is true until starting that back end shows otherwise.
  bool native_works = true;  // On GPUs, by peer access.
  bool nccl_works = true;
  bool peer_access_disabled = false;  // By any rank. It holds only where another way works.
  // Across machines, native_works says whether the ranks of each reach one another.
  int machines = 1;
  int fewest_on_a_machine = 0;
  int most_on_a_machine = 0;
  bool ucx_works = true;             // Until starting it shows otherwise.
  bool host_memory_works = true;     // Likewise.
  int ranks_per_gpu = 1;             // The most.
  bool nvlink = true;                // Between every two GPUs of a machine.
  int pcie_speed = PcieSpeed(0, 0);  // Of the slowest GPU's link.
};

// Each machine's ranks in ascending order, and the machines in the order of their first.
using Machines = std::vector<std::vector<int>>;
Machines FindMachines(const Topology& topology);

Situation Summarize(const Topology& topology, bool on_gpu);

struct Route {
  BackendKind backend;
  Algorithm algorithm;
  const char* reason;  // Static.
};

// Why no call can take the native back end, or null if some can.
const char* NativeObstacle(const Settings& settings, const Situation& situation);

// Why the CUDA back end keeps its workspaces in host memory, or null if it does not.
const char* WhyHostMemory(const Settings& settings, const Situation& situation);

// For the log: what the CUDA back end's data crosses. Empty if it stays on one GPU.
std::string DescribePath(const Settings& settings, const Situation& situation);

// Whether a call of some size would take that back end.
bool Uses(BackendKind backend, const Settings& settings, const Situation& situation);
bool UsesNccl(const Settings& settings, const Situation& situation);
bool UsesTwoLevels(const Settings& settings, const Situation& situation);

// One back end must be able to serve: no obstacle, or it uses NCCL or UCX.
Route ChooseRoute(const Shape& shape, const Settings& settings, const Situation& situation);

}  // namespace allfold

#endif  // ALLFOLD_CORE_ROUTING_ROUTING_H_
