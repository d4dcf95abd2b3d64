// Residual add and RMSNorm of a row by one block, in the order that kernels/types.h fixes, and the
// kernel that fuses them with a one-shot push.
#ifndef ALLFOLD_KERNELS_CUDA_RMS_NORM_H_
#define ALLFOLD_KERNELS_CUDA_RMS_NORM_H_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/push.h"

namespace allfold::gpu {

// Adds the threads' values as a binary tree, neighbours first. Every thread gets the sum.
ALLFOLD_DEVICE float WarpSum(float value) {
  ALLFOLD_UNROLL
  for (int mask = 1; mask < kWarpSize; mask *= 2) value += ShuffleXor(value, mask);
  return value;
}

// Continues that tree over the sums of `count` warps.
ALLFOLD_DEVICE float TreeSum(const Shared& shared, uint32_t count) {
  constexpr uint32_t kEach = sizeof(shared.squares) / sizeof(float) / kWarpSize;
  float sums[kEach];
  ALLFOLD_UNROLL
  for (uint32_t i = 0; i < kEach; ++i) {
    const uint32_t at = ThreadIndex() % kWarpSize * kEach + i;
    sums[i] = at < count ? shared.squares[at] : 0.0F;
  }
  ALLFOLD_UNROLL
  for (uint32_t step = 1; step < kEach; step *= 2) {
    ALLFOLD_UNROLL
    for (uint32_t i = 0; i < kEach; i += 2 * step) sums[i] += sums[i + step];
  }
  return WarpSum(sums[0]);
}

template <bool kWhole>
ALLFOLD_DEVICE Span<kWhole> RowOf(const char* buffer, const Args& args, uint64_t row) {
  return {buffer + row * args.row_bytes, args.row_bytes};
}

// One worker's part in a row. The whole block calls Normalise.
template <typename Case>
class RowNorm {
 public:
  using Format = typename Case::Format;
  static constexpr int kBatch = Case::kBatch;

  ALLFOLD_DEVICE RowNorm(const Args& args, uint64_t row) : args_(args), row_(row) {
    if (IsWorker()) Fetch(args_.residual, WorkerIndex());
  }

  // get_sums(index, sums) gives the ranks' sums for the batch that starts at `index`.
  template <typename GetSums>
  ALLFOLD_DEVICE void Normalise(Shared& shared, GetSums get_sums) {
    // Whole warps go round these loops, for the sake of the shuffles.
    const uint32_t padded = DivideUp(args_.piece, kWarpSize) * kWarpSize;
    uint32_t last = WorkerIndex();
    ForEachBatch<Case>(padded, [&](uint32_t index) {
      if (index != last) Fetch(args_.residual, last = index);
      Vec sums[kBatch] = {};
      if (index < args_.piece) get_sums(index, sums);
      ForBatch<Case>(index, padded, [&](int k, uint32_t at) {
        hidden_[k] = Sum<Format>({sums[k], hidden_[k]});
        if (at < args_.piece) Row(args_.residual_output).Set(at, hidden_[k]);
        const auto values = Format::Widen(hidden_[k]);
        float squares = values.at[0] * values.at[0];
        ALLFOLD_UNROLL
        for (int i = 1; i < values.kCount; ++i) squares += values.at[i] * values.at[i];
        squares = WarpSum(squares);
        if (at % kWarpSize == 0) shared.squares[at / kWarpSize] = squares;
      });
      return true;
    });

    Sync();
    if (!IsWorker()) return;
    const auto size = static_cast<uint32_t>(args_.row_bytes * Format::Wide::kCount / sizeof(Vec));
    const float mean = TreeSum(shared, padded / kWarpSize) / static_cast<float>(size);
    const float scale = 1.0F / sqrtf(mean + args_.epsilon);

    // The last batch is still in registers, and at decoding sizes it is the only one.
    ALLFOLD_NO_UNROLL
    for (uint32_t index = last;; Fetch(args_.residual_output, index)) {
      ForBatch<Case>(index, args_.piece, [&](int k, uint32_t at) {
        auto values = Format::Widen(hidden_[k]);
        const auto factors = Format::Widen(weights_[k]);
        ALLFOLD_UNROLL
        for (int i = 0; i < values.kCount; ++i) values.at[i] = values.at[i] * scale * factors.at[i];
        Row(args_.output).Set(at, Format::Narrow(values));
      });
      if (!Case::kLoops || index == WorkerIndex()) break;
      index -= kBatch * Case::kWorkers;
    }
  }

  ALLFOLD_DEVICE Span<Case::kWhole> Row(const char* buffer) const {
    return RowOf<Case::kWhole>(buffer, args_, row_);
  }

 private:
  ALLFOLD_DEVICE void Fetch(const char* buffer, uint32_t index) {
    ALLFOLD_UNROLL
    for (Vec& value : hidden_) value = {};
    ForBatch<Case>(index, args_.piece, [&](int k, uint32_t at) {
      hidden_[k] = Row(buffer).Get(at);
      weights_[k] = RowOf<Case::kWhole>(args_.weight, args_, 0).Get(at);
    });
  }

  const Args& args_;
  uint64_t row_;
  Vec hidden_[kBatch] = {};
  Vec weights_[kBatch] = {};
};

// `piece` is the vectors of one row and `rounds` the number of rows. A block takes every
// BlockCount()-th row, and all of those fit its mailbox together.
template <typename Case>
struct OneShotRmsNorm {
  static constexpr uint32_t kWorkers = Case::kWorkers;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    Lane lane(args, shared, Case::World(args));
    Mailbox<Case> mailbox(args, lane, false);
    const auto for_each_row = [&](auto action) {
      const uint32_t stride = DivideUp(args.piece, kWarpSize) * kWarpSize;
      uint32_t row = BlockIndex();
      uint32_t first = 0;
      do {
        action(row, first);
        first += stride;
      } while (Case::kLoops && (row += BlockCount()) < args.rounds);
    };

    for_each_row([&](uint32_t row, uint32_t first) {
      Push<Case> push(args, mailbox, RowOf<Case::kWhole>(args.input, args, row), args.piece, first);
      RowNorm<Case> norm(args, row);
      if (first == 0) {
        lane.Enter();
      } else {
        Sync();  // The previous row's squares have been read.
      }
      if (lane.ok()) push.SendToAll();
      norm.Normalise(shared, [&](uint32_t index, Vec(&sums)[Case::kBatch]) {
        if (lane.ok()) push.Reduce(index, [&](int k, uint32_t, Vec sum) { sums[k] = sum; });
      });
    });
    lane.Leave([&] {
      for_each_row([&](uint32_t row, uint32_t) {
        RowOf<Case::kWhole>(args.output, args, row).Poison(args.piece);
        RowOf<Case::kWhole>(args.residual_output, args, row).Poison(args.piece);
      });
    });
  }
};

// The same steps on a sum that is already in `input`.
template <typename Case>
struct AddRmsNorm {
  static constexpr uint32_t kWorkers = Case::kWorkers;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    for (uint64_t row = BlockIndex(); row * args.row_bytes < args.bytes; row += BlockCount()) {
      RowNorm<Case> norm(args, row);
      norm.Normalise(shared, [&](uint32_t index, Vec(&sums)[Case::kBatch]) {
        ForBatch<Case>(index, args.piece,
                       [&](int k, uint32_t at) { sums[k] = norm.Row(args.input).Get(at); });
      });
      Sync();
    }
  }
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_RMS_NORM_H_
