// machine.h on the GPU, and included by it alone. All of the library's PTX is here.
#ifndef ALLFOLD_KERNELS_CUDA_PTX_CUH_
#define ALLFOLD_KERNELS_CUDA_PTX_CUH_

#include <cstdint>

#include "kernels/cuda/layout.h"

namespace allfold::gpu {

ALLFOLD_PRIMITIVE uint32_t ThreadIndex() { return threadIdx.x; }
ALLFOLD_PRIMITIVE uint32_t ThreadCount() { return blockDim.x; }
ALLFOLD_PRIMITIVE uint32_t BlockIndex() { return blockIdx.x; }
ALLFOLD_PRIMITIVE uint32_t BlockCount() { return gridDim.x; }

ALLFOLD_PRIMITIVE uint64_t Nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

ALLFOLD_PRIMITIVE bool SyncAny(bool value) { return __syncthreads_or(value) != 0; }
ALLFOLD_PRIMITIVE void Sync() { __syncthreads(); }
ALLFOLD_PRIMITIVE void SyncWarp() { __syncwarp(); }
ALLFOLD_PRIMITIVE bool SyncWarpAll(bool value) {
  __syncwarp();  // A vote alone orders no accesses.
  return __all_sync(~0U, value) != 0;
}
ALLFOLD_PRIMITIVE float ShuffleXor(float value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

ALLFOLD_PRIMITIVE void WaitForPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

ALLFOLD_PRIMITIVE void AllowNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

#if __CUDA_ARCH__ >= 900
ALLFOLD_DEVICE uint32_t SharedAddress(const void* address) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(address));
}

ALLFOLD_PRIMITIVE void ExpectFromCluster(uint64_t* arrivals, uint32_t bytes) {
  if (threadIdx.x == kWarpSize) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1;\n"
        "mbarrier.init.shared::cta.b64 [%0 + 8], 1;\n"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0 + 8], %1;\n"
        "fence.mbarrier_init.release.cluster;" ::"r"(SharedAddress(arrivals)),
        "r"(bytes)
        : "memory");
  }
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

ALLFOLD_PRIMITIVE void WaitForCluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

ALLFOLD_PRIMITIVE void SendInCluster(uint32_t block, float* place, float value,
                                     uint64_t* arrivals) {
  asm volatile(
      "{ .reg .b32 place, arrivals;\n"
      "mapa.shared::cluster.u32 place, %0, %3;\n"
      "mapa.shared::cluster.u32 arrivals, %2, %3;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [place], %1, [arrivals]; }" ::"r"(
          SharedAddress(place)),
      "f"(value), "r"(SharedAddress(arrivals)), "r"(block)
      : "memory");
}

ALLFOLD_PRIMITIVE void ReceiveFromCluster(uint64_t* arrivals) {
  for (uint32_t done = 0; done == 0;) {
    asm volatile(
        "{ .reg .pred done;\n"
        "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], 0;\n"
        "selp.u32 %0, 1, 0, done; }"
        : "=r"(done)
        : "r"(SharedAddress(arrivals))
        : "memory");
  }
}
#else
// Earlier GPUs have no clusters, so no plan for them calls these.
ALLFOLD_PRIMITIVE void ExpectFromCluster(uint64_t*, uint32_t) {}
ALLFOLD_PRIMITIVE void WaitForCluster() {}
ALLFOLD_PRIMITIVE void SendInCluster(uint32_t, float*, float, uint64_t*) {}
ALLFOLD_PRIMITIVE void ReceiveFromCluster(uint64_t*) {}
#endif

ALLFOLD_PRIMITIVE uint32_t Pinned(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

ALLFOLD_PRIMITIVE uint64_t Pinned(uint64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

ALLFOLD_PRIMITIVE void* Pin(void* address) {
  asm volatile("" : "+l"(address));
  return address;
}

ALLFOLD_PRIMITIVE Vec Load(const Vec* address) {
  Vec value;
  asm volatile("ld.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(value.lo), "=l"(value.hi)
               : "l"(address)
               : "memory");
  return value;
}

ALLFOLD_PRIMITIVE void Store(Vec* address, Vec value) {
  asm volatile("st.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(value.lo), "l"(value.hi)
               : "memory");
}

ALLFOLD_PRIMITIVE void Prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

ALLFOLD_PRIMITIVE Vec LoadRelaxed(const Vec* address) {
  Vec value;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(value.lo), "=l"(value.hi)
               : "l"(address)
               : "memory");
  return value;
}

ALLFOLD_PRIMITIVE uint32_t LoadRelaxed(const uint32_t* address) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

ALLFOLD_PRIMITIVE uint8_t LoadRelaxed(const uint8_t* address) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.u8 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return static_cast<uint8_t>(value);
}

ALLFOLD_PRIMITIVE uint64_t LoadAcquire(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

ALLFOLD_PRIMITIVE void StoreRelaxed(Vec* address, Vec value) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(value.lo),
               "l"(value.hi)
               : "memory");
}

ALLFOLD_PRIMITIVE void StoreRelaxed(uint64_t* address, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

ALLFOLD_PRIMITIVE void StoreRelaxed(uint32_t* address, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

ALLFOLD_PRIMITIVE void StoreRelaxed(uint8_t* address, uint8_t value) {
  asm volatile("st.relaxed.sys.global.u8 [%0], %1;" ::"l"(address), "r"(uint32_t{value})
               : "memory");
}

ALLFOLD_PRIMITIVE void StoreRelease(uint64_t* address, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

ALLFOLD_PRIMITIVE void Fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

ALLFOLD_PRIMITIVE Vec LoadRelaxed(const Vec* address, CacheHint hint) {
  Vec value;
  asm volatile("ld.relaxed.sys.global.L2::cache_hint.v2.u64 {%0, %1}, [%2], %3;"
               : "=l"(value.lo), "=l"(value.hi)
               : "l"(address), "l"(static_cast<uint64_t>(hint))
               : "memory");
  return value;
}

ALLFOLD_PRIMITIVE uint32_t LoadRelaxed(const uint32_t* address, CacheHint hint) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.L2::cache_hint.u32 %0, [%1], %2;"
               : "=r"(value)
               : "l"(address), "l"(static_cast<uint64_t>(hint))
               : "memory");
  return value;
}

ALLFOLD_PRIMITIVE void StoreRelaxed(Vec* address, Vec value, CacheHint hint) {
  asm volatile("st.relaxed.sys.global.L2::cache_hint.v2.u64 [%0], {%1, %2}, %3;" ::"l"(address),
               "l"(value.lo), "l"(value.hi), "l"(static_cast<uint64_t>(hint))
               : "memory");
}

ALLFOLD_PRIMITIVE uint32_t FetchAdd(uint32_t* address, uint32_t value) {
  uint32_t old;
  asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(address), "r"(value)
               : "memory");
  return old;
}

ALLFOLD_PRIMITIVE uint32_t FetchAdd(uint32_t* address, uint32_t value, CacheHint hint) {
  uint32_t old;
  asm volatile("atom.relaxed.gpu.global.add.L2::cache_hint.u32 %0, [%1], %2, %3;"
               : "=r"(old)
               : "l"(address), "r"(value), "l"(static_cast<uint64_t>(hint))
               : "memory");
  return old;
}

ALLFOLD_PRIMITIVE void Add(uint32_t* address, uint32_t value) {
  asm volatile("red.relaxed.gpu.global.add.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

ALLFOLD_PRIMITIVE void Add(uint32_t* address, uint32_t value, CacheHint hint) {
  asm volatile("red.relaxed.gpu.global.add.L2::cache_hint.u32 [%0], %1, %2;" ::"l"(address),
               "r"(value), "l"(static_cast<uint64_t>(hint))
               : "memory");
}

ALLFOLD_PRIMITIVE void Add(uint64_t* address, uint64_t value) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

ALLFOLD_PRIMITIVE void AddForPeers(uint32_t* address, uint32_t value) {
  asm volatile("red.relaxed.sys.global.add.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

ALLFOLD_PRIMITIVE uint32_t FetchOr(uint32_t* address, uint32_t value) {
  return atomicOr(address, value);
}

ALLFOLD_PRIMITIVE void IncrementRelease(uint32_t* address) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(address) : "memory");
}

ALLFOLD_PRIMITIVE float Float16ToFloat(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

ALLFOLD_PRIMITIVE uint32_t PackFloat16(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

ALLFOLD_PRIMITIVE uint32_t PackBfloat16(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

ALLFOLD_PRIMITIVE uint32_t AddFloat16(uint32_t a, uint32_t b) {
  uint32_t sums;
  asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sums) : "r"(a), "r"(b));
  return sums;
}

// As a * 1 + b, since the addition itself came with Hopper.
ALLFOLD_PRIMITIVE uint32_t AddBfloat16(uint32_t a, uint32_t b) {
  uint32_t sums;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sums) : "r"(a), "r"(0x3f803f80), "r"(b));
  return sums;
}

#if __CUDA_ARCH__ >= 890
// To E4M3, with the bits of fold.h's Float8, which serves earlier GPUs and the simulator.
ALLFOLD_PRIMITIVE uint16_t PackFloat8(float low, float high) {
  uint16_t bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}
#endif

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_PTX_CUH_
