// The __global__ function around each kernel body. Each family is compiled in a file of its own.
#ifndef ALLFOLD_KERNELS_CUDA_ENTRY_CUH_
#define ALLFOLD_KERNELS_CUDA_ENTRY_CUH_

#include <initializer_list>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/plan.h"

namespace allfold::gpu {

// Two blocks fit a multiprocessor: one that runs, and one of the next kernel that waits for it.
template <typename Body>
__global__ void __launch_bounds__(kWarpSize + Body::kWorkers, 2)
    RunKernel(const __grid_constant__ Args args) {
  __shared__ Shared shared;
  Body::Run(args, shared);
}

template <typename Body>
struct Entry {
  static const void* Address() { return reinterpret_cast<const void*>(&RunKernel<Body>); }
};

// Unlike <<<>>>, this neither reads nor hides an earlier error of the thread.
template <typename... Parameters>
cudaError_t Start(void (*kernel)(Parameters...), int blocks, int threads, cudaStream_t stream,
                  Parameters... values) {
  void* arguments[] = {static_cast<void*>(&values)...};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, arguments, 0,
                          stream);
}

// Loads kernels on the current device, and returns the first error.
template <typename... Kernels>
cudaError_t LoadAll(Kernels... kernels) {
  cudaFuncAttributes attributes{};
  for (const void* kernel : {reinterpret_cast<const void*>(kernels)...}) {
    if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel)) return error;
  }
  return cudaSuccess;
}

const void* OneShotKernel(const Variant& variant);
const void* TwoShotKernel(const Variant& variant);
const void* ChunkedKernel(const Variant& variant);
const void* ExchangeKernel(const Variant& variant);
const void* RelayKernel(const Variant& variant);
const void* RmsNormKernel(const Variant& variant);

cudaError_t LoadControlKernels();
cudaError_t LoadLocalKernels();
cudaError_t LoadPipeKernels();
cudaError_t LoadRemapCheck();

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_ENTRY_CUH_
