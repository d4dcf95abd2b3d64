// Adds up a row's squares as the binary tree that kernels/types.h fixes.
//
// Each warp sums 32 vectors by shuffles, and leaves that sum in the shared memory of every block
// that has a part of the row. Those blocks are a cluster. A warp sends its sum even if it has given
// up on a peer, so the wait for the others is bounded by theirs.
#ifndef ALLFOLD_KERNELS_CUDA_ROW_SUM_H_
#define ALLFOLD_KERNELS_CUDA_ROW_SUM_H_

#include <cstdint>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/machine.h"

namespace allfold::gpu {

// Of the first `threads` of a warp, a power of two, neighbours first. Each of them gets the sum.
ALLFOLD_DEVICE float WarpSum(float value, uint32_t threads = kWarpSize) {
  ALLFOLD_UNROLL
  for (int mask = 1; mask < kWarpSize; mask *= 2) {
    if (static_cast<uint32_t>(mask) >= threads) break;
    value += ShuffleXor(value, mask);
  }
  return value;
}

// Every thread of every block of the row makes one, and calls Total.
class RowSum {
 public:
  ALLFOLD_DEVICE RowSum(Shared& shared, uint32_t warps, uint32_t blocks)
      : shared_(shared), warps_(warps), blocks_(blocks) {
    if (blocks_ > 1) ExpectFromCluster(&shared_.arrivals, warps_ * sizeof(float));
  }

  // Call once, before Put.
  ALLFOLD_DEVICE void AwaitOtherBlocks() const {
    if (blocks_ > 1) WaitForCluster();
  }

  // The whole warp calls it.
  ALLFOLD_DEVICE void Put(uint32_t warp, float squares) const {
    const float sum = WarpSum(squares);
    const uint32_t block = ThreadIndex() % kWarpSize;
    if (block >= blocks_) return;
    if (blocks_ == 1) {
      shared_.squares[warp] = sum;
    } else {
      SendInCluster(block, &shared_.squares[warp], sum, &shared_.arrivals);
    }
  }

  ALLFOLD_DEVICE float Total() const {
    if (blocks_ == 1) {
      Sync();
    } else {
      ReceiveFromCluster(&shared_.arrivals);
    }
    // Groups of this many threads each do the same, which saves the shuffles that would add zeros.
    constexpr uint32_t kEach = kMaxRowWarps / kWarpSize;
    const uint32_t threads = warps_ <= 2 * kEach ? 2 : (warps_ <= 4 * kEach ? 4 : kWarpSize);
    const uint32_t first = (ThreadIndex() & (threads - 1)) * kEach;
    float sums[kEach];
    ALLFOLD_UNROLL
    for (uint32_t i = 0; i < kEach; ++i) sums[i] = shared_.squares[first + i];
    ALLFOLD_UNROLL
    for (uint32_t i = 0; i < kEach; ++i) sums[i] = first + i < warps_ ? sums[i] : 0.0F;
    ALLFOLD_UNROLL
    for (uint32_t step = 1; step < kEach; step *= 2) {
      ALLFOLD_UNROLL
      for (uint32_t i = 0; i < kEach; i += 2 * step) sums[i] += sums[i + step];
    }
    return WarpSum(sums[0], threads);
  }

 private:
  Shared& shared_;
  uint32_t warps_;
  uint32_t blocks_;
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_ROW_SUM_H_
