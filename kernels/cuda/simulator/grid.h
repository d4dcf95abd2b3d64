// machine.h on the CPU. A grid's threads are fibers of the calling thread, run in random order.
//
// It is weaker than the CPU's own memory model in the ways that the protocols must survive. The two
// words of a vector are loaded and stored apart, and a block's relaxed stores of vectors and bytes
// are held back and performed in random order, until a release, a fence or the end of the kernel.
#ifndef ALLFOLD_KERNELS_CUDA_SIMULATOR_GRID_H_
#define ALLFOLD_KERNELS_CUDA_SIMULATOR_GRID_H_

#include <cstdint>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/plan.h"

namespace allfold::gpu {

struct SimulatedKernel {
  void (*body)(const Args&, Shared&) = nullptr;
  uint32_t max_threads = 0;
};

// Aborts the process on a launch that a GPU would refuse, or on a barrier that cannot complete.
void RunGrid(const SimulatedKernel& kernel, const Plan& plan, const Args& args, uint64_t seed);

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_SIMULATOR_GRID_H_
