// Times one contender on one case, the same way for all.
#ifndef ALLFOLD_BENCH_GPU_MEASURE_H_
#define ALLFOLD_BENCH_GPU_MEASURE_H_

#include "bench/case.h"
#include "bench/gpu/contender.h"
#include "bench/gpu/team.h"

namespace allfold::bench {

// Picks the fastest variant in a short trial, then takes the median of `repeats` runs, each as long
// as its slowest rank. With `verify`, a wrong result is the Result's error. After an exception the
// contender is not to be used again.
Result Measure(Team& team, Contender& contender, const Case& what, int repeats, bool verify);

// Keeps the GPUs busy for long enough to raise their clocks.
void WarmUp(Team& team);

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_GPU_MEASURE_H_
