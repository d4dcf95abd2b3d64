// The harness's own kernels. Each function puts one launch on the rank's stream.
#ifndef ALLFOLD_BENCH_GPU_KERNELS_H_
#define ALLFOLD_BENCH_GPU_KERNELS_H_

#include <cstddef>
#include <cstdint>

#include "bench/case.h"
#include "bench/gpu/team.h"

namespace allfold::bench {

inline constexpr float kEpsilon = 1e-5F;

// Writes the rank's inputs from `seed`, and fills its outputs with NaN.
void LaunchFill(const Rank& rank, const Case& what, uint32_t seed);

// Sets `wrong_element` if the rank's outputs are not what `seed` should give.
void LaunchVerify(const Rank& rank, const Case& what, uint32_t seed, volatile Signals* signals);

// Holds the stream until `open_gate` is `ticket`, or sets `late_gate` after `nanoseconds`.
void LaunchGate(const Rank& rank, volatile Signals* signals, uint32_t ticket, uint64_t nanoseconds);

void LaunchEmpty(const Rank& rank);

// An ordinary kernel, with no dependent launch, within the rank's share of the GPU.
void LaunchCopy(const Rank& rank, const void* from, size_t bytes, void* to);

// The same, but what it reads of host memory crosses the link every time.
void LaunchUncachedCopy(const Rank& rank, const void* from, size_t bytes, void* to);

// The second half of the unfused operation: adds the residual to `scratch`, and normalises.
void LaunchAddAndNorm(const Rank& rank, const Case& what, bool dependent_launch);

// Dependent launch and clusters came with compute capability 9.0.
bool HasDependentLaunch(int device);

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_GPU_KERNELS_H_
