// Where the ranks are. Every rank holds the same copy.
#ifndef ALLFOLD_CORE_ROUTING_TOPOLOGY_H_
#define ALLFOLD_CORE_ROUTING_TOPOLOGY_H_

#include <array>
#include <cstdint>
#include <vector>

namespace allfold {

using Identity = std::array<uint8_t, 16>;

// Trivially copyable, as it travels between ranks.
struct Placement {
  Identity machine{};  // Equal for ranks under one running kernel, whatever their host names.
  Identity process{};  // Equal for ranks that share an address space.
  Identity gpu{};      // The device's UUID; zero on the CPU.
  int32_t multiprocessors = 0;
  int32_t nccl_version = 0;          // 0 where no usable NCCL was found, or none was looked for.
  Identity nccl_host{};              // The machine as NCCL sees it: by NCCL_HOSTID, if that is set.
  int32_t peer_access_disabled = 0;  // By NCCL's variables.
};

struct Topology {
  std::vector<Placement> ranks;
  // The most ranks on any one physical GPU. A group keeps its parent's figure, since those ranks
  // are still there. Their kernels wait for each other, so all must fit on the GPU together.
  int ranks_per_gpu = 1;
  bool is_group = false;
};

}  // namespace allfold

#endif  // ALLFOLD_CORE_ROUTING_TOPOLOGY_H_
