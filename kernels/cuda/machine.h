// All that the protocols need from the hardware. ptx.cuh defines it for the GPU, and the simulator
// for the CPU, so that the same protocol code runs on both.
#ifndef ALLFOLD_KERNELS_CUDA_MACHINE_H_
#define ALLFOLD_KERNELS_CUDA_MACHINE_H_

#include <cstdint>

#include "kernels/cuda/layout.h"

// Rare code is kept in COLD functions. A kernel starts with an empty instruction cache, and each
// jump over code that it does not need costs about as much as a load.
#ifdef __CUDACC__
#define ALLFOLD_DEVICE __device__ __forceinline__
#define ALLFOLD_DEVICE_COLD inline __device__ __noinline__
#define ALLFOLD_PRIMITIVE ALLFOLD_DEVICE
#define ALLFOLD_UNROLL _Pragma("unroll")
#define ALLFOLD_NO_UNROLL _Pragma("unroll 1")
#else
#define ALLFOLD_DEVICE inline
#define ALLFOLD_DEVICE_COLD inline
#define ALLFOLD_PRIMITIVE
#define ALLFOLD_UNROLL
#define ALLFOLD_NO_UNROLL
#endif

namespace allfold::gpu {

ALLFOLD_PRIMITIVE uint32_t ThreadIndex();
ALLFOLD_PRIMITIVE uint32_t ThreadCount();
ALLFOLD_PRIMITIVE uint32_t BlockIndex();
ALLFOLD_PRIMITIVE uint32_t BlockCount();
ALLFOLD_PRIMITIVE uint64_t Nanoseconds();

// A barrier of the block. Returns whether any thread passed true.
ALLFOLD_PRIMITIVE bool SyncAny(bool value);
ALLFOLD_PRIMITIVE void Sync();
ALLFOLD_PRIMITIVE void SyncWarp();
// A barrier of the warp. Returns whether every thread passed true.
ALLFOLD_PRIMITIVE bool SyncWarpAll(bool value);
// The value of the thread whose index differs by `mask`. The whole warp calls it.
ALLFOLD_PRIMITIVE float ShuffleXor(float value, int mask);

// Programmatic dependent launch. Until the first returns, the stream's previous kernel may still
// be running. After the second, its next kernel may start.
ALLFOLD_PRIMITIVE void WaitForPreviousKernel();
ALLFOLD_PRIMITIVE void AllowNextKernel();

// Messages between the shared memories of a cluster's blocks. Every thread calls Expect, which sets
// two counts, and then Wait. Once for each count it may then Send, and Receive, which returns once
// `bytes` are in.
ALLFOLD_PRIMITIVE void ExpectFromCluster(uint64_t* arrivals, uint32_t bytes);
ALLFOLD_PRIMITIVE void WaitForCluster();
ALLFOLD_PRIMITIVE void SendInCluster(uint32_t block, float* place, float value, uint64_t* arrivals);
ALLFOLD_PRIMITIVE void ReceiveFromCluster(uint64_t* arrivals);

// The same value, held in registers. The compiler would otherwise work it out again at each use.
ALLFOLD_PRIMITIVE uint32_t Pinned(uint32_t value);
ALLFOLD_PRIMITIVE uint64_t Pinned(uint64_t value);
ALLFOLD_PRIMITIVE void* Pin(void* address);
template <typename T>
ALLFOLD_DEVICE T* Pinned(T* address) {
  return static_cast<T*>(Pin(address));
}

// Weak accesses, to memory that no one else touches meanwhile.
ALLFOLD_PRIMITIVE Vec Load(const Vec* address);
ALLFOLD_PRIMITIVE void Store(Vec* address, Vec value);

// Brings a line into the L2 cache, and its page into the TLB. It is no access.
ALLFOLD_PRIMITIVE void Prefetch(const void* address);

// Strong accesses, at system scope.
ALLFOLD_PRIMITIVE Vec LoadRelaxed(const Vec* address);
ALLFOLD_PRIMITIVE uint32_t LoadRelaxed(const uint32_t* address);
ALLFOLD_PRIMITIVE uint8_t LoadRelaxed(const uint8_t* address);
ALLFOLD_PRIMITIVE uint64_t LoadAcquire(const uint64_t* address);
ALLFOLD_PRIMITIVE void StoreRelaxed(Vec* address, Vec value);
ALLFOLD_PRIMITIVE void StoreRelaxed(uint64_t* address, uint64_t value);
ALLFOLD_PRIMITIVE void StoreRelaxed(uint32_t* address, uint32_t value);
ALLFOLD_PRIMITIVE void StoreRelaxed(uint8_t* address, uint8_t value);
ALLFOLD_PRIMITIVE void StoreRelease(uint64_t* address, uint64_t value);
ALLFOLD_PRIMITIVE void Fence();

ALLFOLD_PRIMITIVE Vec LoadRelaxed(const Vec* address, CacheHint hint);
ALLFOLD_PRIMITIVE uint32_t LoadRelaxed(const uint32_t* address, CacheHint hint);
ALLFOLD_PRIMITIVE void StoreRelaxed(Vec* address, Vec value, CacheHint hint);

// Atomics on this GPU's own memory. A Fetch returns the old value.
ALLFOLD_PRIMITIVE uint32_t FetchAdd(uint32_t* address, uint32_t value);
ALLFOLD_PRIMITIVE uint32_t FetchAdd(uint32_t* address, uint32_t value, CacheHint hint);
ALLFOLD_PRIMITIVE void Add(uint32_t* address, uint32_t value);
ALLFOLD_PRIMITIVE void Add(uint32_t* address, uint32_t value, CacheHint hint);
ALLFOLD_PRIMITIVE void Add(uint64_t* address, uint64_t value);
ALLFOLD_PRIMITIVE uint32_t FetchOr(uint32_t* address, uint32_t value);
ALLFOLD_PRIMITIVE void IncrementRelease(uint32_t* address);

// To a word that peers read. No other GPU may write it, as PCIe has no atomics between GPUs.
ALLFOLD_PRIMITIVE void AddForPeers(uint32_t* address, uint32_t value);

// Conversions that round to nearest even, and turn any NaN into 0x7fff.
ALLFOLD_PRIMITIVE float Float16ToFloat(uint16_t bits);
ALLFOLD_PRIMITIVE uint32_t PackFloat16(float low, float high);
ALLFOLD_PRIMITIVE uint32_t PackBfloat16(float low, float high);
// Of two pairs, likewise.
ALLFOLD_PRIMITIVE uint32_t AddFloat16(uint32_t a, uint32_t b);
ALLFOLD_PRIMITIVE uint32_t AddBfloat16(uint32_t a, uint32_t b);

// The thread's number among the workers. In the first warp it is past the end of any loop.
ALLFOLD_DEVICE uint32_t WorkerIndex() { return ThreadIndex() - kWarpSize; }
ALLFOLD_DEVICE bool IsWorker() { return ThreadIndex() >= kWarpSize; }

}  // namespace allfold::gpu

#ifdef __CUDACC__
#include "kernels/cuda/ptx.cuh"
#endif

#endif  // ALLFOLD_KERNELS_CUDA_MACHINE_H_
