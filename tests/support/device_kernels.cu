#include <cuda_runtime.h>

#include "tests/support/device_kernels.h"

namespace allfold::multirank {
namespace {

constexpr size_t kThreads = 256;
constexpr size_t kMaxBlocks = 32;

__device__ uint64_t Nanoseconds() {
  uint64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)::"memory");
  return time;
}

__global__ void TransferKernel(Transfer transfer) {
#if __CUDA_ARCH__ >= 900
  if (transfer.release_dependents) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  const uint64_t end = Nanoseconds() + transfer.delay_ns;
  while (transfer.delay_ns != 0 && Nanoseconds() < end) {
  }
  const size_t first = (blockIdx.x * kThreads) + threadIdx.x;
  const size_t stride = gridDim.x * kThreads;
  const uintptr_t address_bits =
      reinterpret_cast<uintptr_t>(transfer.to) | reinterpret_cast<uintptr_t>(transfer.from);
  const bool wide = transfer.from != nullptr && address_bits % sizeof(uint4) == 0;
  const size_t words = wide ? transfer.bytes / sizeof(uint4) : 0;
  for (size_t i = first; i < words; i += stride) {
    reinterpret_cast<uint4*>(transfer.to)[i] = reinterpret_cast<const uint4*>(transfer.from)[i];
  }
  for (size_t i = (words * sizeof(uint4)) + first; i < transfer.bytes; i += stride) {
    transfer.to[i] = transfer.from == nullptr ? transfer.fill : transfer.from[i];
  }
}

}  // namespace

cudaError_t LaunchTransfer(const Transfer& transfer, cudaStream_t stream) {
  const size_t wanted = 1 + (transfer.bytes / (kThreads * sizeof(uint4)));
  const auto blocks = static_cast<unsigned>(wanted < kMaxBlocks ? wanted : kMaxBlocks);
  Transfer argument = transfer;
  void* arguments[] = {&argument};
  return cudaLaunchKernel(TransferKernel, blocks, kThreads, arguments, 0, stream);
}

}  // namespace allfold::multirank
