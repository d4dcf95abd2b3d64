// How a workspace is cut up, and how a call is spread over it. Pure functions of values that all
// ranks agree on, but for the choice between a kernel's cases.
#ifndef ALLFOLD_KERNELS_CUDA_PLAN_H_
#define ALLFOLD_KERNELS_CUDA_PLAN_H_

#include <cstdint>

#include "kernels/cuda/layout.h"

namespace allfold::gpu {

enum class Kernel : uint8_t {
  kOneShot,
  kTwoShot,
  kChunked,  // Direct where it can be, else staged, or two-shot with Args::push.
  kReduceScatter,
  kCopy,
  kRelayAllReduce,  // These three stand in for the three above, in host memory.
  kRelayReduceScatter,
  kRelayCopy,
  kOneShotRmsNorm,
  kTwoShotRmsNorm,
  kSumRows,  // In place of those two with a cluster.
  kAddRmsNorm,
};
inline constexpr int kKernelCount = 12;

// Names one compiled kernel.
struct Variant {
  Kernel kernel;
  DType dtype;
  int world;
  bool whole_sum;  // A sum, with every buffer aligned and made of whole vectors.
  bool once;       // A worker for each vector of a piece, and one piece for each block.
};

struct Plan {
  Variant variant;
  uint32_t blocks;
  uint32_t threads;
  uint32_t cluster;
};

// At most `max_lanes` lanes: fewer if each would be too small to be of use.
Layout MakeLayout(uint64_t workspace_bytes, int world, int max_lanes, int max_cluster);

// The lanes for messages follow those of `layout`, and take up to `bytes`.
PipeLayout MakePipeLayout(const Layout& layout, uint64_t bytes, int world);

// The most workers of a norm's kernel, in which each holds a vector of `slots` ranks with a
// residual.
constexpr uint32_t NormWorkers(bool fast, int slots) {
  return fast && slots < kMaxRanks ? kManyWorkers : kFewWorkers;
}

// Whether kOneShotRmsNorm or kTwoShotRmsNorm can take the call that `args` describes.
bool FitsFusedNorm(Kernel kernel, const Args& args);

// Fills in what a norm's kernel needs besides the rows' sizes and `output`.
void SetNorm(const NormForm& form, const NormOperands& operands, Args& args);

// The most that one launch of kOneShot or kTwoShot takes. The other kernels take any size.
uint64_t Capacity(Kernel kernel, const Layout& layout, int world);

// Also sets the fields of `args` that say how the call is cut up.
// For kSumRows they must be those of the kernel that it replaces.
Plan MakePlan(Kernel kernel, Args& args);

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_PLAN_H_
