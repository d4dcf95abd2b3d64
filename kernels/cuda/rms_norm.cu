#include "kernels/cuda/entry.cuh"
#include "kernels/cuda/rms_norm.h"
#include "kernels/cuda/select.h"

namespace allfold::gpu {

const void* RmsNormKernel(const Variant& variant) {
  if (variant.kernel == Kernel::kOneShotRows) return Entry<OneShotRows>::Address();
  return variant.kernel == Kernel::kAddRmsNorm ? SelectLocalNorm<Entry, AddRmsNorm>(variant)
                                               : SelectRmsNorm<Entry, OneShotRmsNorm>(variant);
}

}  // namespace allfold::gpu
