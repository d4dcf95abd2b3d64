// The benchmarks' input, as a pure function that host and device code share.
#ifndef ALLFOLD_BENCH_VALUES_H_
#define ALLFOLD_BENCH_VALUES_H_

#include <cstdint>

namespace allfold::bench {

inline constexpr int kMaxRanks = 16;

// A pseudo-random integer from -15 to 15. Any sum of kMaxRanks + 1 of them is exact in bfloat16, so
// every contender must give the same result whatever its order and its precision.
constexpr float Value(uint32_t seed, uint32_t source, uint32_t index) {
  uint32_t hash = index + (seed * 32 + source) * 0x9e3779b9U;
  hash = (hash ^ (hash >> 16)) * 0x7feb352dU;
  hash = (hash ^ (hash >> 15)) * 0x846ca68bU;
  return static_cast<float>(static_cast<int>(((hash >> 16) * 31) >> 16) - 15);
}

constexpr float SumOfValues(uint32_t seed, int ranks, uint32_t index) {
  float sum = 0;
  for (int rank = 0; rank < ranks; ++rank) sum += Value(seed, rank, index);
  return sum;
}

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_VALUES_H_
