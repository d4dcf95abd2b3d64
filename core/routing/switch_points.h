// The default sizes, in bytes, at which a call changes its algorithm or back end.
#ifndef ALLFOLD_CORE_ROUTING_SWITCH_POINTS_H_
#define ALLFOLD_CORE_ROUTING_SWITCH_POINTS_H_

#include <algorithm>
#include <cstdint>

namespace allfold {

// The most ranks that each native back end serves.
inline constexpr int kMaxHostWorldSize = 64;
inline constexpr int kMaxCudaWorldSize = 8;

// The most messages that start together on the CUDA back end, where they are one kernel's
// arguments.
inline constexpr int kMaxCudaMessages = 128;

struct SwitchPoints {
  uint64_t one_shot_max_size = 0;
  uint64_t two_shot_max_size = 0;
  uint64_t native_max_size = 0;
};

// For CPU ranks, for GPU ranks on NVLink, and for those that share a GPU and its memory.
SwitchPoints DefaultSwitchPoints(int world_size, bool on_gpu, bool shared_gpu);

// What a PCIe link carries each way, in bytes a microsecond. With zeros it is PCIe 4 x16.
constexpr int PcieSpeed(int generation, int width) {
  constexpr int kFirstGenerationLane = 172;  // 70% of the raw rate. Each generation doubles it.
  if (generation <= 0 || width <= 0) return PcieSpeed(4, 16);
  return (kFirstGenerationLane << (std::min(generation, 8) - 1)) * std::min(width, 32);
}

// For GPUs that reach each other over PCIe, and for those that meet in host memory. Ranks that
// share a GPU divide its `speed`.
SwitchPoints PcieSwitchPoints(int world_size, int speed, int ranks_per_gpu);
SwitchPoints HostMemorySwitchPoints(int world_size, int speed, int ranks_per_gpu);

// The largest all-reduce that the link model gives to two levels, on two or more machines with that
// many ranks each. 0 where it gives them none.
uint64_t DefaultTwoLevelMaxSize(int machines, int ranks_per_machine);

// For CPU ranks on UCX.
uint64_t DefaultUcxOneShotMaxSize(int world_size);

}  // namespace allfold

#endif  // ALLFOLD_CORE_ROUTING_SWITCH_POINTS_H_
