// The host back end's limits and switch points.
#ifndef ALLFOLD_CORE_HOST_TUNING_H_
#define ALLFOLD_CORE_HOST_TUNING_H_

#include <cstdint>

namespace allfold::host {

inline constexpr int kMaxWorldSize = 64;

// One-shot saves a round, but with W ranks each adds W times as much as in two-shot.
constexpr uint64_t DefaultOneShotMaxSize(int world_size) {
  if (world_size <= 2) return 8192;
  return world_size <= 4 ? 4096 : 2048;
}

}  // namespace allfold::host

#endif  // ALLFOLD_CORE_HOST_TUNING_H_
