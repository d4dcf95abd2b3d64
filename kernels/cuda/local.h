// Kernels that touch only this rank's memory. Pointers need only their element's alignment.
#ifndef ALLFOLD_KERNELS_CUDA_LOCAL_H_
#define ALLFOLD_KERNELS_CUDA_LOCAL_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/norm.h"
#include "kernels/types.h"

namespace allfold::gpu {

// Loads every kernel of the library on the current device. Loading one later would wait for the
// device, and so for any peer's kernel that is waiting for it.
cudaError_t LoadKernels();

// Reduces `part_count` arrays of `count` elements, `stride` bytes apart, in order.
cudaError_t LaunchReduceParts(const void* parts, uint64_t stride, int part_count, uint64_t count,
                              DType dtype, ReduceOp op, void* output, cudaStream_t stream);

// The steps of the fused RMSNorm that follow the sum, which `values` holds until it gets the
// output.
cudaError_t LaunchAddRmsNorm(void* values, uint64_t rows, uint32_t hidden_size, DType dtype,
                             const NormForm& form, const NormOperands& operands,
                             cudaStream_t stream);

// Fills `output` with NaN of any float type if `*failed`, read on the device, is not zero.
cudaError_t LaunchPoisonIf(const uint32_t* failed, void* output, uint64_t bytes,
                           cudaStream_t stream);

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_LOCAL_H_
