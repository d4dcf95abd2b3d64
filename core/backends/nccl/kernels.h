// The two kernels that only the NCCL route needs.
#ifndef ALLFOLD_CORE_BACKENDS_NCCL_KERNELS_H_
#define ALLFOLD_CORE_BACKENDS_NCCL_KERNELS_H_

#include <cuda_runtime_api.h>

#include <cstdint>

namespace allfold::nccl {

// Loads both on the current device.
cudaError_t LoadOwnKernels();

// Adds one to `*count`, in device memory, and copies it to `*mirror`, in mapped host memory.
cudaError_t LaunchCount(uint64_t* count, uint64_t* mirror, cudaStream_t stream);

// Sets `part_count` matrices of `rows` rows, `stride` bytes apart, side by side in `output`.
cudaError_t LaunchJoinColumns(const void* parts, uint64_t stride, int part_count, uint64_t rows,
                              uint64_t row_bytes, void* output, cudaStream_t stream);

}  // namespace allfold::nccl

#endif  // ALLFOLD_CORE_BACKENDS_NCCL_KERNELS_H_
