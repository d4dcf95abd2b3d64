#include "kernels/cuda/entry.cuh"
#include "kernels/cuda/relay.h"

namespace allfold::gpu {

const void* RelayKernel(const Variant& variant) {
  if (variant.kernel == Kernel::kRelayCopy) return Entry<RelayExchange<false>>::Address();
  if (variant.kernel == Kernel::kRelayReduceScatter) return Entry<RelayExchange<true>>::Address();
  return Entry<RelayAllReduce>::Address();
}

}  // namespace allfold::gpu
