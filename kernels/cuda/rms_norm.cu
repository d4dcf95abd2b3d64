#include "kernels/cuda/entry.cuh"
#include "kernels/cuda/rms_norm.h"
#include "kernels/cuda/select.h"

namespace allfold::gpu {

const void* RmsNormKernel(const Variant& variant) {
  if (variant.kernel == Kernel::kSumRows) return Entry<SumRows>::Address();
  if (variant.kernel == Kernel::kAddRmsNorm) return SelectLocalNorm<Entry, AddRmsNorm>(variant);
  return variant.kernel == Kernel::kOneShotRmsNorm
             ? SelectRmsNorm<Entry, OneShotRmsNorm>(variant)
             : SelectOverWorlds<Entry, TwoShotRmsNorm>(variant);
}

}  // namespace allfold::gpu
