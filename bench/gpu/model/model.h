// The cost of an all-reduce inside a model: two processes trace a decoder's graph, and the
// contenders take turns in it.
#ifndef ALLFOLD_BENCH_GPU_MODEL_MODEL_H_
#define ALLFOLD_BENCH_GPU_MODEL_MODEL_H_

#include "bench/flags.h"

namespace allfold::bench {

// Forks, so it must come before CUDA and any thread. Returns the exit status.
int RunModel(const Flags& flags);

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_GPU_MODEL_MODEL_H_
