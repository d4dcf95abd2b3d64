// Turns a call into kernel launches. It makes no CUDA call, so the simulator uses it too.
#ifndef ALLFOLD_CORE_BACKENDS_CUDA_LAUNCHES_H_
#define ALLFOLD_CORE_BACKENDS_CUDA_LAUNCHES_H_

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/call/signature.h"
#include "kernels/cuda/layout.h"
#include "kernels/cuda/plan.h"

namespace allfold::cuda {

// Whether a call of this size would use registered buffers in place.
bool MayGoDirect(Algorithm algorithm, uint64_t bytes, const gpu::Args& args);

// Fills in the call's part of `args`, and returns the kernel that moves its data.
gpu::Kernel Describe(const Call& call, Algorithm algorithm, gpu::Args& args);

// Each rank's call, as far as the kernel that found a mismatch knew it.
std::vector<std::optional<Signature>> SignaturesIn(const gpu::Status& status,
                                                   const gpu::Args& args);

// Calls launch(plan, args) for each. `args` comes with the communicator's part and the regions.
// fits(plan) says whether this rank can launch a cluster; what the peers see does not depend on it.
template <typename Fits, typename Launch>
void ForEachLaunch(const Call& call, Algorithm algorithm, gpu::Args args, Fits fits,
                   Launch launch) {
  gpu::Kernel kernel = Describe(call, algorithm, args);
  const uint64_t bytes = args.bytes;
  const uint64_t capacity = gpu::Capacity(kernel, args.layout, args.world);
  for (uint64_t done = 0;; args.input += capacity, args.output += capacity) {
    args.bytes = std::min(bytes - done, capacity);
    gpu::Plan plan = gpu::MakePlan(kernel, args);
    if (plan.cluster > 1 && !fits(plan)) {
      kernel = gpu::Kernel::kOneShotRows;
      plan = gpu::MakePlan(kernel, args);
    }
    launch(plan, args);
    done += args.bytes;
    if (done == bytes) break;
  }
  if (call.shape.traits().epilogue == Epilogue::kRmsNorm && bytes != 0 &&
      kernel != gpu::Kernel::kOneShotRmsNorm) {
    args.input = args.output = static_cast<char*>(call.output);
    args.bytes = bytes;
    const gpu::Plan plan = gpu::MakePlan(gpu::Kernel::kAddRmsNorm, args);
    launch(plan, args);
  }
}

}  // namespace allfold::cuda

#endif  // ALLFOLD_CORE_BACKENDS_CUDA_LAUNCHES_H_
