// Residual add and RMSNorm, in the steps that kernels/types.h fixes: alone, and fused with a
// one-shot push. `rounds` is the number of rows, and `piece` the vectors of a row in one block.
#ifndef ALLFOLD_KERNELS_CUDA_RMS_NORM_H_
#define ALLFOLD_KERNELS_CUDA_RMS_NORM_H_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/push.h"
#include "kernels/cuda/row_sum.h"

namespace allfold::gpu {

ALLFOLD_DEVICE uint32_t RowVectors(const Args& args) {
  return (static_cast<uint32_t>(args.row_bytes) + 15) / 16;
}
ALLFOLD_DEVICE uint32_t RowWarps(const Args& args) {
  return (RowVectors(args) + kWarpSize - 1) / kWarpSize;
}

// One worker's share of one part of a row.
template <typename Case>
class RowPart {
 public:
  using Format = typename Case::Format;
  using Buffer = Span<Case::kWhole>;
  static constexpr int kBatch = Case::kBatch;

  ALLFOLD_DEVICE RowPart(const Args& args, uint64_t row, uint32_t part)
      : args_(args),
        row_(row),
        start_(part * args.cut.piece),
        vectors_(RowVectors(args) - start_ < args.cut.piece ? RowVectors(args) - start_
                                                            : args.cut.piece) {}

  ALLFOLD_DEVICE uint32_t vectors() const { return vectors_; }
  ALLFOLD_DEVICE Buffer Of(const char* buffer) const {
    return Buffer(buffer + row_ * args_.row_bytes, args_.row_bytes).From(start_);
  }

  // Call before Normalise, once the previous kernel has finished.
  ALLFOLD_DEVICE void Prefetch() {
    if (IsWorker()) Fetch(args_.residual, WorkerIndex());
  }

  // The whole block calls this. get_sums(index, sums) gives the ranks' sums for the batch that
  // starts at `index`, or returns false.
  template <typename GetSums>
  ALLFOLD_DEVICE void Normalise(const RowSum& row_sum, GetSums get_sums) {
    // Whole warps go round this loop, for the sake of the shuffles.
    const uint32_t padded = (vectors_ + kWarpSize - 1) / kWarpSize * kWarpSize;
    uint32_t last = WorkerIndex();
    ForEachBatch<Case>(padded, [&](uint32_t index) {
      if (index != last) Fetch(args_.residual, last = index);
      Vec sums[kBatch] = {};
      if (index < vectors_ && !get_sums(index, sums)) sums[0] = {kEmpty, kEmpty};
      ForBatch<Case>(index, padded, [&](int k, uint32_t at) {
        hidden_[k] = Sum<Format>({sums[k], hidden_[k]});
        const auto values = Format::Widen(hidden_[k]);
        float squares = values.at[0] * values.at[0];
        ALLFOLD_UNROLL
        for (int i = 1; i < values.kCount; ++i) squares += values.at[i] * values.at[i];
        row_sum.Put((start_ + at) / kWarpSize, squares);
        if (at < vectors_) Of(args_.residual_output).Set(at, hidden_[k]);
      });
      return true;
    });

    const float total = row_sum.Total();
    if (!IsWorker()) return;
    const auto size = static_cast<uint32_t>(args_.row_bytes * Format::Wide::kCount / sizeof(Vec));
    const float scale = 1.0F / sqrtf(total / static_cast<float>(size) + args_.epsilon);

    // The last batch is still in registers, and at decoding sizes it is the only one.
    ALLFOLD_NO_UNROLL
    for (uint32_t index = last;; Fetch(args_.residual_output, index)) {
      ForBatch<Case>(index, vectors_, [&](int k, uint32_t at) {
        auto values = Format::Widen(hidden_[k]);
        const auto factors = Format::Widen(weights_[k]);
        ALLFOLD_UNROLL
        for (int i = 0; i < values.kCount; ++i) values.at[i] = values.at[i] * scale * factors.at[i];
        Of(args_.output).Set(at, Format::Narrow(values));
      });
      if (!Case::kLoops || index == WorkerIndex()) break;
      index -= kBatch * Case::kWorkers;
    }
  }

  ALLFOLD_DEVICE void Poison() const {
    Of(args_.output).Poison(vectors_);
    Of(args_.residual_output).Poison(vectors_);
  }

 private:
  ALLFOLD_DEVICE void Fetch(const char* buffer, uint32_t index) {
    ALLFOLD_UNROLL
    for (Vec& value : hidden_) value = {};
    ForBatch<Case>(index, vectors_, [&](int k, uint32_t at) {
      hidden_[k] = Of(buffer).Get(at);
      weights_[k] = Buffer(args_.weight, args_.row_bytes).From(start_).Get(at);
    });
  }

  const Args& args_;
  uint64_t row_;
  uint32_t start_;
  uint32_t vectors_;
  Vec hidden_[kBatch] = {};
  Vec weights_[kBatch] = {};
};

// Few rows are each split over args.parts blocks, since one block's path to memory is narrow. Of
// many, a block takes every BlockCount()-th, and all of those fit its mailbox together.
template <typename Base>
struct OneShotRmsNorm {
  // The residual and the weights take registers too.
  using Case = Batched<Base, (Base::kBatch > 2 ? 2 : Base::kBatch)>;
  static constexpr uint32_t kWorkers = Case::kWorkers;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    const uint32_t first_row = BlockIndex() / args.parts;
    const uint32_t part = BlockIndex() - first_row * args.parts;
    const auto for_each_row = [&](auto action) {
      uint32_t row = first_row;
      uint32_t mailbox_index = 0;
      do {
        action(RowPart<Case>(args, row, part), mailbox_index);
        mailbox_index += args.cut.piece;
      } while (Case::kLoops && (row += BlockCount()) < args.cut.rounds);
    };

    const RowSum row_sum(shared, RowWarps(args), args.parts);
    Lane lane(args, shared, Case::World(args));
    Mailbox<Case> mailbox(args, lane, false);
    for_each_row([&](RowPart<Case> row, uint32_t mailbox_index) {
      Push<Case> push(args, mailbox, row.Of(args.input), row.vectors(), mailbox_index);
      if (mailbox_index == 0) {
        lane.Enter();
      } else {
        Sync();  // The previous row's squares have been read.
      }
      if (lane.ok()) push.SendToAll();
      row.Prefetch();
      row_sum.AwaitOtherBlocks();
      row.Normalise(row_sum, [&](uint32_t index, Vec(&sums)[Case::kBatch]) {
        return lane.ok() && push.Reduce(index, [&](int k, uint32_t, Vec sum) { sums[k] = sum; });
      });
    });
    lane.Leave([&] { Poison(args, first_row, part); });
  }

  static ALLFOLD_DEVICE_COLD void Poison(const Args& args, uint32_t first_row, uint32_t part) {
    for (uint32_t row = first_row; row < args.cut.rounds; row += BlockCount()) {
      RowPart<Case>(args, row, part).Poison();
    }
  }
};

// The push of OneShotRmsNorm alone, with each row split in the same way, for a stream on which the
// cluster does not fit. Its peers cannot tell the two apart. AddRmsNorm follows it.
struct OneShotRows {
  static constexpr uint32_t kWorkers = General::kWorkers;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    const RowPart<GeneralSum<Float32>> part(args, BlockIndex() / args.parts,
                                            BlockIndex() % args.parts);
    const Span<false> output = part.Of(args.output);
    Lane lane(args, shared, args.world);
    Mailbox<General> mailbox(args, lane, false);
    Push<General> push(args, mailbox, part.Of(args.input), part.vectors());
    lane.Enter();
    if (lane.ok()) {
      push.SendToAll();
      push.ReduceAll([&](int, uint32_t at, Vec sum) { output.Set(at, sum); });
    }
    lane.Leave([&] { output.Poison(part.vectors()); });
  }
};

// The same steps on a sum that is already in `input`.
template <typename Case>
struct AddRmsNorm {
  static constexpr uint32_t kWorkers = Case::kWorkers;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    WaitForPreviousKernel();
    AllowNextKernel();
    for (uint64_t index = BlockIndex();; Sync()) {
      RowPart<Case> row(args, index, 0);
      row.Prefetch();
      row.Normalise(
          RowSum(shared, RowWarps(args), 1), [&](uint32_t first, Vec(&sums)[Case::kBatch]) {
            ForBatch<Case>(first, row.vectors(),
                           [&](int k, uint32_t at) { sums[k] = row.Of(args.input).Get(at); });
            return true;
          });
      index += BlockCount();
      if (index * args.row_bytes >= args.bytes) break;
    }
  }
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_RMS_NORM_H_
