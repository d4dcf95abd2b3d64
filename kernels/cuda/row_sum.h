// Combines a value from each vector of a row, as the binary tree that kernels/norm.h fixes.
//
// Each warp combines 32 vectors by shuffles, and leaves that in the shared memory of every block
// that has a part of the row. Those blocks are a cluster. A warp sends its value even if it has
// given up on a peer, so the wait for the others is bounded by theirs.
#ifndef ALLFOLD_KERNELS_CUDA_ROW_SUM_H_
#define ALLFOLD_KERNELS_CUDA_ROW_SUM_H_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/fold.h"
#include "kernels/cuda/layout.h"
#include "kernels/cuda/machine.h"
#include "kernels/norm.h"

namespace allfold::gpu {

// What is combined, in which half of Shared, and what a row's total is turned into. The values have
// no sign, so a zero changes nothing.
struct Squares {
  static constexpr int kPlace = 0;
  static ALLFOLD_DEVICE float Combine(float a, float b) { return a + b; }
  ALLFOLD_DEVICE float Finish(float total) const {
    return 1.0F / sqrtf(total / static_cast<float>(hidden_size) + epsilon);
  }

  uint32_t hidden_size;
  float epsilon;
};
struct Largest {
  static constexpr int kPlace = 1;
  // As integers, so that a NaN wins.
  static ALLFOLD_DEVICE float Combine(float a, float b) {
    return BitCast<uint32_t>(a) < BitCast<uint32_t>(b) ? b : a;
  }
  static ALLFOLD_DEVICE float Finish(float total) { return RowScale(BitCast<uint32_t>(total)); }
};

// Every thread of every block of a row makes one, and calls AwaitAll.
//
// With kByAll there is one row, and every warp works out its result, which is quickest. Otherwise
// one warp does for each row, which takes fewer instructions.
template <typename Kind, bool kByAll>
class RowSum {
 public:
  ALLFOLD_DEVICE RowSum(Shared& shared, Kind kind, uint32_t row_warps, uint32_t blocks)
      : shared_(shared), kind_(kind), warps_(row_warps), blocks_(blocks) {}

  // These two come first, and serve both kinds. A block of a cluster has a barrier between them.
  ALLFOLD_DEVICE void Prepare() const {
    if (blocks_ > 1) ExpectFromCluster(shared_.arrivals, warps_ * sizeof(float));
    ALLFOLD_NO_UNROLL
    for (uint32_t i = warps_ + ThreadIndex(); kByAll && i < readers() * kEach; i += ThreadCount()) {
      shared_.of_warps[0][i] = shared_.of_warps[1][i] = 0;
    }
  }
  ALLFOLD_DEVICE void AwaitOtherBlocks() const {
    if (blocks_ > 1) WaitForCluster();
  }

  // The whole warp calls it.
  ALLFOLD_DEVICE void Put(uint32_t warp, float value) const {
    const float sum = OfWarp(value);
    const uint32_t block = ThreadIndex() % kWarpSize;
    if (block >= blocks_) return;
    if (blocks_ == 1) {
      values()[warp] = sum;
    } else {
      SendInCluster(block, &values()[warp], sum, arrivals());
    }
  }

  ALLFOLD_DEVICE void AwaitAll(uint32_t rows) const {
    if (blocks_ == 1) {
      Sync();
    } else {
      ReceiveFromCluster(arrivals());
    }
    if constexpr (!kByAll) FinishRows(rows);
  }

  // The whole warp calls it.
  ALLFOLD_DEVICE float Result(uint32_t row) const {
    return kByAll ? kind_.Finish(Total(0)) : values()[row * warps_];
  }

 private:
  static constexpr uint32_t kEach = kMaxTileWarps / kWarpSize;

  ALLFOLD_DEVICE void FinishRows(uint32_t rows) const {
    ALLFOLD_NO_UNROLL
    for (uint32_t row = ThreadIndex() / kWarpSize; row < rows; row += ThreadCount() / kWarpSize) {
      const float result = kind_.Finish(Total(row));
      SyncWarp();
      if (ThreadIndex() % kWarpSize == 0) values()[row * warps_] = result;
    }
    Sync();
  }

  // Groups of this many threads each do the same, which saves the shuffles that would add zeros.
  ALLFOLD_DEVICE uint32_t readers() const {
    return warps_ <= 2 * kEach ? 2 : (warps_ <= 4 * kEach ? 4 : kWarpSize);
  }

  ALLFOLD_DEVICE float Total(uint32_t row) const {
    const uint32_t first = (ThreadIndex() & (readers() - 1)) * kEach;
    float sums[kEach] = {};
    ALLFOLD_UNROLL
    for (uint32_t i = 0; i < kEach; ++i) {
      if (kByAll || first + i < warps_) sums[i] = values()[row * warps_ + first + i];
    }
    ALLFOLD_UNROLL
    for (uint32_t step = 1; step < kEach; step *= 2) {
      ALLFOLD_UNROLL
      for (uint32_t i = 0; i < kEach; i += 2 * step) {
        sums[i] = Kind::Combine(sums[i], sums[i + step]);
      }
    }
    return OfWarp(sums[0], readers());
  }

  // Of the first `threads` of a warp, a power of two, neighbours first. Each of them gets it.
  static ALLFOLD_DEVICE float OfWarp(float value, uint32_t threads = kWarpSize) {
    ALLFOLD_UNROLL
    for (int mask = 1; mask < kWarpSize; mask *= 2) {
      if (static_cast<uint32_t>(mask) >= threads) break;
      value = Kind::Combine(value, ShuffleXor(value, mask));
    }
    return value;
  }

  ALLFOLD_DEVICE float* values() const { return shared_.of_warps[Kind::kPlace]; }
  ALLFOLD_DEVICE uint64_t* arrivals() const { return &shared_.arrivals[Kind::kPlace]; }

  Shared& shared_;
  Kind kind_;
  uint32_t warps_;
  uint32_t blocks_;
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_ROW_SUM_H_
