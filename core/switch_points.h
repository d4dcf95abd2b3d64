// The default sizes, in bytes, at which a call on GPUs changes its algorithm or back end.
#ifndef ALLFOLD_CORE_SWITCH_POINTS_H_
#define ALLFOLD_CORE_SWITCH_POINTS_H_

#include <cstdint>

namespace allfold {

struct SwitchPoints {
  uint64_t one_shot_max_size = 0;
  uint64_t two_shot_max_size = 0;
  uint64_t native_max_size = 0;
};

SwitchPoints DefaultCudaSwitchPoints(int world_size, bool shared_gpu);

}  // namespace allfold

#endif  // ALLFOLD_CORE_SWITCH_POINTS_H_
