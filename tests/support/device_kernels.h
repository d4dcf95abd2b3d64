// The kernels behind Stream. They are small, so that they fit beside peers' waiting kernels.
#ifndef ALLFOLD_TESTS_SUPPORT_DEVICE_KERNELS_H_
#define ALLFOLD_TESTS_SUPPORT_DEVICE_KERNELS_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace allfold::multirank {

struct Transfer {
  uint8_t* to = nullptr;
  const uint8_t* from = nullptr;  // If null, every byte becomes `fill`.
  size_t bytes = 0;
  uint8_t fill = 0;
  uint64_t delay_ns = 0;
  bool release_dependents = false;  // Lets a dependent launch start before the delay.
};

cudaError_t LaunchTransfer(const Transfer& transfer, cudaStream_t stream);

}  // namespace allfold::multirank

#endif  // ALLFOLD_TESTS_SUPPORT_DEVICE_KERNELS_H_
