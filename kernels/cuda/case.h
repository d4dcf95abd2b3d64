// What a kernel is specialised for.
#ifndef ALLFOLD_KERNELS_CUDA_CASE_H_
#define ALLFOLD_KERNELS_CUDA_CASE_H_

#include <cstdint>

#include "kernels/cuda/fold.h"
#include "kernels/cuda/layout.h"
#include "kernels/cuda/machine.h"

namespace allfold::gpu {

// A kernel is compiled for a Case. All cases of a kernel speak the same protocol, so each rank
// picks its own by its own pointers' alignment.
//
// The sum of aligned, whole vectors at a fixed world size. With kOnce there is a worker for each
// vector of a piece, and the kernel has no loop over data: at these sizes instructions are latency.
template <typename F, int kWorld, bool kOnce>
struct FastSum {
  using Format = F;
  static constexpr bool kWhole = true;
  static constexpr int kSlots = kWorld;
  static constexpr bool kLoops = !kOnce;
  static constexpr uint32_t kWorkers = kOnce ? kManyWorkers : kFewWorkers;
  // How many vectors of each rank a worker has in flight, kWorkers apart.
  static constexpr int kBatch = kOnce ? 1 : kMaxRanks / kWorld;

  static ALLFOLD_DEVICE int World(const Args& /*args*/) { return kWorld; }
  static ALLFOLD_DEVICE bool NeedsEveryBit(const Args& /*args*/) { return false; }
  static ALLFOLD_DEVICE Vec Reduce(const Vec (&vectors)[kSlots], const Args& /*args*/) {
    if constexpr (kWorld == 2) return SumOfTwo<F>(vectors[0], vectors[1]);
    return Sum<F>(vectors);
  }
};

// Everything else.
struct General {
  static constexpr bool kWhole = false;
  static constexpr int kSlots = kMaxRanks;
  static constexpr bool kLoops = true;
  static constexpr uint32_t kWorkers = kFewWorkers;
  static constexpr int kBatch = 1;

  struct ArraySource {
    const Vec* vectors;
    ALLFOLD_DEVICE Vec operator()(int rank) const { return vectors[rank]; }
  };

  static ALLFOLD_DEVICE int World(const Args& args) { return args.world; }
  static ALLFOLD_DEVICE bool NeedsEveryBit(const Args& args) { return !Is<kEscapable>(args.dtype); }
  static ALLFOLD_DEVICE Vec Reduce(const Vec (&vectors)[kSlots], const Args& args) {
    // Fold indexes at run time. Giving it a copy lets the caller's array stay in registers.
    Vec copy[kSlots];
    ALLFOLD_UNROLL
    for (int rank = 0; rank < kSlots; ++rank) copy[rank] = vectors[rank];
    return Fold(ArraySource{copy}, args.world, args.dtype, args.op);
  }
};

// A sum of one float type, at any world size and alignment.
template <typename F>
struct GeneralSum : General {
  using Format = F;

  static ALLFOLD_DEVICE bool NeedsEveryBit(const Args& /*args*/) { return false; }
  static ALLFOLD_DEVICE Vec Reduce(const Vec (&vectors)[kSlots], const Args& args) {
    return Sum<F>(vectors, args.world);
  }
};

// The same of aligned, whole vectors, at any world size that has a FastSum.
template <typename F>
struct WholeSum : GeneralSum<F> {
  static constexpr bool kWhole = true;
};

// The same case with batches of another size.
template <typename Case, int kSize>
struct Batched : Case {
  static constexpr int kBatch = kSize;
};

// Calls action(k, index + k * kWorkers) for each of a batch that is below `count`.
template <typename Case, typename Action>
ALLFOLD_DEVICE void ForBatch(uint32_t index, uint32_t count, Action action) {
  ALLFOLD_UNROLL
  for (int k = 0; k < Case::kBatch; ++k) {
    if (index + k * Case::kWorkers < count) action(k, index + k * Case::kWorkers);
  }
}

// Calls action(index) for the start of each of this worker's batches, until it returns false.
template <typename Case, typename Action>
ALLFOLD_DEVICE void ForEachBatch(uint32_t count, Action action) {
  ALLFOLD_NO_UNROLL
  for (uint32_t index = WorkerIndex(); index < count; index += Case::kBatch * Case::kWorkers) {
    if (!action(index) || !Case::kLoops) break;
  }
}

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_CASE_H_
