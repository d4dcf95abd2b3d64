#include "kernels/cuda/entry.cuh"
#include "kernels/cuda/select.h"
#include "kernels/cuda/two_shot.h"

namespace allfold::gpu {

const void* TwoShotKernel(const Variant& variant) {
  return SelectAllReduce<Entry, TwoShot>(variant);
}

}  // namespace allfold::gpu
