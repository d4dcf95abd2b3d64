// Finds out, in a replay, whether a call's buffers are still the memory that was registered.
//
// Their owner may unmap virtual memory and map other pages at the same address, and no host code
// runs before a replay. So the rank keeps a second mapping of the registered pages, which is its
// own entry in their Region, and this kernel compares the two. If they differ it clears the
// region's key, and the call that follows is staged.
//
// The output is about to be overwritten, so a word of each mapping is marked and looked for in the
// second one. Others may be reading the input, so it is compared whole: equal bytes give the right
// result, whichever pages hold them.
#ifndef ALLFOLD_KERNELS_CUDA_REMAP_CHECK_H_
#define ALLFOLD_KERNELS_CUDA_REMAP_CHECK_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/layout.h"

namespace allfold::gpu {

struct RemapCheck {
  struct Range {
    RegionRef region;
    uint64_t address;  // A multiple of 16.
    uint64_t bytes;    // 0 if there is nothing to check.
  };
  Range compared;
  Range probed;
  uint64_t probe_stride;  // A power of two that divides the address of each mapping.
};

// It takes only the communicator's part of `args`. The kernel lets no dependent one start early, so
// the next one sees a cleared key even before its dependency wait.
cudaError_t LaunchRemapCheck(const Args& args, const RemapCheck& check, cudaStream_t stream);

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_REMAP_CHECK_H_
