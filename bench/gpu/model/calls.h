// Finds a collective's calls in a trace of the decoder, and what they cost it.
#ifndef ALLFOLD_BENCH_GPU_MODEL_CALLS_H_
#define ALLFOLD_BENCH_GPU_MODEL_CALLS_H_

#include <vector>

#include "bench/gpu/trace.h"

namespace allfold::bench {

// In microseconds. A kernel that starts early, by dependent launch, has a negative gap.
struct CallTime {
  double gap_before = 0;
  double duration = 0;
  double gap_after = 0;

  double total() const { return gap_before + duration + gap_after; }
};

// A call is whatever runs between two of the decoder's kernels, within one step.
std::vector<CallTime> FindCalls(const std::vector<KernelRun>& runs);

// Takes both ranks' times for the same calls. A call counts on the rank that spent less in it: that
// one came last, and the other's time includes waiting for it. Returns the mean of the middle half,
// since a median would have the steps of the GPU's clock.
CallTime Typical(const std::vector<CallTime>& one, const std::vector<CallTime>& other);

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_GPU_MODEL_CALLS_H_
