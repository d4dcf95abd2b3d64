// Which calls the kernels of relay.h take, and how they cut them up. Pure functions of values that
// all ranks agree on.
#ifndef ALLFOLD_KERNELS_CUDA_RELAY_PLAN_H_
#define ALLFOLD_KERNELS_CUDA_RELAY_PLAN_H_

#include <cstdint>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/plan.h"

namespace allfold::gpu {

inline constexpr uint32_t kRelayBuffers = 4;
inline constexpr uint32_t kLineVectors = 128 / sizeof(Vec);  // The link moves whole lines best.

constexpr uint32_t RelaySlotVectors(const Layout& layout) {
  return layout.stage_vectors / kRelayBuffers / kLineVectors * kLineVectors;
}

constexpr bool IsRelay(Kernel kernel) {
  return kernel >= Kernel::kRelayAllReduce && kernel <= Kernel::kRelayCopy;
}

// Of an all-reduce.
constexpr uint32_t RelayShards(int world) { return world <= 2 ? 1 : world; }

// A lag of 2 hides the barriers, but the pipeline takes longer to fill.
constexpr uint32_t RelayLag(const Args& args) { return args.cut.rounds > 2 ? 2 : 1; }

// The kernel that takes the place of `kernel` for this call, or else `kernel`.
Kernel RelayedOr(Kernel kernel, const Args& args);

Cut SpreadRelay(Kernel kernel, const Args& args);

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_RELAY_PLAN_H_
