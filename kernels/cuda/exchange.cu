#include "kernels/cuda/entry.cuh"
#include "kernels/cuda/exchange.h"

namespace allfold::gpu {

const void* ExchangeKernel(const Variant& variant) {
  return variant.kernel == Kernel::kCopy ? Entry<Copy>::Address() : Entry<ReduceScatter>::Address();
}

}  // namespace allfold::gpu
