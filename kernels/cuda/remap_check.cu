#include <algorithm>

#include "kernels/cuda/entry.cuh"
#include "kernels/cuda/fold.h"
#include "kernels/cuda/machine.h"
#include "kernels/cuda/remap_check.h"

namespace allfold::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorsInFlight = 4;
constexpr uint64_t kMostBlocks = 256;

// The range's address in the second mapping, or 0 if that may not be touched.
__device__ uint64_t AliasOf(const RemapCheck::Range& range, const State& state, int rank) {
  const Region& region = state.regions[range.region.index];
  if (range.bytes == 0 || LoadAcquire(&region.key) != range.region.key) return 0;
  return region.addresses[rank] + range.region.offset;
}

__device__ bool HoldsOtherBytes(const RemapCheck::Range& range, uint64_t alias) {
  const auto* const own = BitCast<const Vec*>(range.address);
  const auto* const other = BitCast<const Vec*>(alias);
  const uint64_t first = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint64_t step = uint64_t{gridDim.x} * kThreads;
  const uint64_t vectors = range.bytes / sizeof(Vec);
  uint64_t difference = 0;
  for (uint64_t at = first; at < vectors; at += kVectorsInFlight * step) {
    ALLFOLD_UNROLL
    for (int k = 0; k < kVectorsInFlight; ++k) {
      const uint64_t index = at + k * step < vectors ? at + k * step : at;
      const Vec a = own[index];
      const Vec b = other[index];
      difference |= (a.lo ^ b.lo) | (a.hi ^ b.hi);
    }
  }
  if (const uint64_t at = vectors * sizeof(Vec) + first; at < range.bytes) {
    difference |=
        *BitCast<const uint8_t*>(range.address + at) ^ *BitCast<const uint8_t*>(alias + at);
  }
  return difference != 0;
}

// The mark is the address, so that two pages that have changed places cannot vouch for each other.
// A proxy fence would make sure that it is seen, but takes microseconds. Without one the worst that
// can happen is a staged call.
template <typename Word>
__device__ bool ShowsMark(uint64_t address, uint64_t alias) {
  volatile Word& own = *BitCast<Word*>(address);
  const volatile Word& seen = *BitCast<Word*>(alias);
  const Word value = own;
  const auto mark = static_cast<Word>(seen == static_cast<Word>(address) ? ~address : address);
  own = mark;
  __threadfence();
  const bool shown = seen == mark;
  __threadfence();
  own = value;  // In place, the output is the input.
  return shown;
}

__device__ bool IsOtherMemory(const RemapCheck::Range& range, uint64_t alias, uint64_t stride) {
  const uint64_t end = range.address + range.bytes;
  bool other = false;
  for (uint64_t page = (range.address & ~(stride - 1)) + threadIdx.x * stride; page < end;
       page += kThreads * stride) {
    const uint64_t at = page > range.address ? page : range.address;
    const uint64_t there = alias + (at - range.address);
    other |= !(end - at >= sizeof(uint64_t) ? ShowsMark<uint64_t>(at, there)
                                            : ShowsMark<uint8_t>(at, there));
  }
  return other;
}

__global__ void __launch_bounds__(kThreads)
    CheckRemap(State* state, int rank, const RemapCheck check) {
  __shared__ uint64_t compared;
  __shared__ uint64_t probed;
  if (threadIdx.x == 0) {
    // Counted first, so that the host waits for whoever saw an entry that it clears.
    atomicAdd(&state->progress.remap_checks, 1);
    __threadfence();
    const bool open = (LoadRelaxed(&state->progress.lanes[0].ticket) & kTicketClosed) == 0;
    compared = open ? AliasOf(check.compared, *state, rank) : 0;
    probed = open && blockIdx.x == 0 ? AliasOf(check.probed, *state, rank) : 0;
  }
  __syncthreads();
  const auto withdraw = [&](const RemapCheck::Range& range) {
    // By now the host may have given the entry to another region.
    atomicCAS(reinterpret_cast<unsigned long long*>(&state->regions[range.region.index].key),
              range.region.key, 0);
    __threadfence();
  };
  if (probed != 0 && IsOtherMemory(check.probed, probed, check.probe_stride)) {
    withdraw(check.probed);
  }
  if (compared != 0 && HoldsOtherBytes(check.compared, compared)) withdraw(check.compared);
  __syncthreads();
  if (threadIdx.x == 0) atomicSub(&state->progress.remap_checks, 1);
}

}  // namespace

cudaError_t LoadRemapCheck() { return LoadAll(CheckRemap); }

cudaError_t LaunchRemapCheck(const Args& args, const RemapCheck& check, cudaStream_t stream) {
  constexpr uint64_t kBlockBytes = sizeof(Vec) * kThreads * kVectorsInFlight;
  const uint64_t blocks = std::clamp<uint64_t>(check.compared.bytes / kBlockBytes, 1, kMostBlocks);
  return Start(CheckRemap, static_cast<int>(blocks), kThreads, stream, args.state, args.rank,
               check);
}

}  // namespace allfold::gpu
