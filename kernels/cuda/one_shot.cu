#include "kernels/cuda/entry.cuh"
#include "kernels/cuda/one_shot.h"
#include "kernels/cuda/select.h"

namespace allfold::gpu {

const void* OneShotKernel(const Variant& variant) {
  return SelectAllReduce<Entry, OneShot>(variant);
}

}  // namespace allfold::gpu
