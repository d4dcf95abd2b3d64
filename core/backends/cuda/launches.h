// Turns a call into kernel launches. It makes no CUDA call, so the simulator uses it too.
#ifndef ALLFOLD_CORE_BACKENDS_CUDA_LAUNCHES_H_
#define ALLFOLD_CORE_BACKENDS_CUDA_LAUNCHES_H_

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/call/signature.h"
#include "kernels/cuda/layout.h"
#include "kernels/cuda/plan.h"
#include "kernels/cuda/relay_plan.h"

namespace allfold::cuda {

// Whether the call would use registered buffers in place.
bool MayGoDirect(const Shape& shape, Algorithm algorithm, const gpu::Args& args);

// Fills in the call's part of `args`, and returns the kernel that moves its data.
gpu::Kernel Describe(const Call& call, Algorithm algorithm, gpu::Args& args);

// Fills in the batch's part of `args`, and returns how many blocks it takes.
uint32_t DescribeBatch(const Call& call, gpu::BatchArgs& args);

// The failure that a kernel has reported in `status`.
Error ErrorIn(gpu::Fault fault, const gpu::Status& status, const gpu::Args& args,
              std::chrono::nanoseconds timeout);

// Each rank's call, as far as the kernel that found a mismatch knew it.
std::vector<std::optional<Signature>> SignaturesIn(const gpu::Status& status,
                                                   const gpu::Args& args);

// A broadcast as a scatter, an all-gather and the few bytes left over. The root then sends the
// message less than twice, however many ranks there are.
template <typename Launch>
void BroadcastInParts(const gpu::Args& whole, Launch launch) {
  const uint64_t part = whole.bytes / whole.world / sizeof(gpu::Vec) * sizeof(gpu::Vec);
  const uint64_t done = part * whole.world;
  const auto copy = [&](const char* input, uint64_t stride, int root, uint64_t bytes,
                        char* output) {
    if (bytes == 0) return;
    gpu::Args args = whole;
    args.input = input;
    args.input_stride = stride;
    args.root = root;
    args.bytes = args.row_bytes = bytes;
    args.output = output;
    const gpu::Plan plan = gpu::MakePlan(gpu::Kernel::kCopy, args);
    launch(plan, args);
  };
  char* const own = whole.output + whole.rank * part;
  copy(whole.input, part, whole.root, part, own);
  copy(own, 0, -1, part, whole.output);
  copy(whole.rank == whole.root ? whole.input + done : nullptr, 0, whole.root, whole.bytes - done,
       whole.output + done);
}

// Calls launch(plan, args) for each. `args` comes with the communicator's part and the regions.
// fits(plan) says whether this rank can launch a cluster; what the peers see does not depend on it.
template <typename Fits, typename Launch>
void ForEachLaunch(const Call& call, Algorithm algorithm, gpu::Args args, Fits fits,
                   Launch launch) {
  gpu::Kernel kernel = gpu::RelayedOr(Describe(call, algorithm, args), args);
  const uint64_t bytes = args.bytes;
  if (algorithm == Algorithm::kTwoShot && args.root >= 0 && args.input_stride == 0 && bytes != 0) {
    return BroadcastInParts(args, launch);
  }
  const uint64_t capacity = gpu::Capacity(kernel, args.layout, args.world);
  for (uint64_t done = 0;; args.input += capacity, args.output += capacity) {
    args.bytes = std::min(bytes - done, capacity);
    gpu::Plan plan = gpu::MakePlan(kernel, args);
    if (plan.cluster > 1 && !fits(plan)) {
      kernel = gpu::Kernel::kSumRows;
      plan = gpu::MakePlan(kernel, args);
    }
    launch(plan, args);
    done += args.bytes;
    if (done == bytes) break;
  }
  if (call.shape.traits().epilogue == Epilogue::kRmsNorm && bytes != 0 &&
      kernel != gpu::Kernel::kOneShotRmsNorm && kernel != gpu::Kernel::kTwoShotRmsNorm) {
    args.input = args.output = static_cast<char*>(call.output);
    args.bytes = bytes;
    const gpu::Plan plan = gpu::MakePlan(gpu::Kernel::kAddRmsNorm, args);
    launch(plan, args);
  }
}

}  // namespace allfold::cuda

#endif  // ALLFOLD_CORE_BACKENDS_CUDA_LAUNCHES_H_
