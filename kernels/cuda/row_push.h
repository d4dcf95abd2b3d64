// The two ways in which the fused norm gets the ranks' sums of a tile. Making one starts its first
// loads. The whole block then enters the lane and calls Send and Settle, and the workers sweep the
// tile with Load and Get. No place of an output is written before the same place of the input is
// read, so the input may be `output` or the residual's.
#ifndef ALLFOLD_KERNELS_CUDA_ROW_PUSH_H_
#define ALLFOLD_KERNELS_CUDA_ROW_PUSH_H_

#include <cstdint>

#include "kernels/cuda/lane.h"
#include "kernels/cuda/mailbox.h"
#include "kernels/cuda/row_tile.h"

namespace allfold::gpu {

// Each rank pushes its tile to every peer, and adds up what it receives.
template <typename Case>
class OneShotSums {
 public:
  ALLFOLD_DEVICE OneShotSums(const Args& args, Lane& lane, RowTile<Case>& tile)
      : args_(args), lane_(lane), tile_(tile), mailbox_(args, lane, false) {
    Load();
  }

  ALLFOLD_DEVICE void Send() {
    if (!lane_.ok()) return;
    tile_.Sweep(
        [&] { Load(); },
        [&] { tile_.ForData([&](int k, auto at) { mailbox_.SendToAll(at.index, own_[k]); }); });
  }
  ALLFOLD_DEVICE void Settle() const {}

  ALLFOLD_DEVICE void Load() {
    ALLFOLD_UNROLL
    for (Vec& value : own_) value = {};  // Or the last batch would keep its registers meanwhile.
    tile_.ForData([&](int k, auto at) { own_[k] = tile_.Get(args_.input, at); });
  }

  ALLFOLD_DEVICE bool Get(Vec (&sums)[Case::kBatch]) {
    if (!lane_.ok()) return false;
    if (Case::kBatch == 1 && !tile_[0]) return true;
    Vec values[Case::kBatch][Case::kSlots];
    ALLFOLD_UNROLL
    for (int k = 0; k < Case::kBatch; ++k) {
      ALLFOLD_UNROLL
      for (Vec& value : values[k]) value = own_[k];
    }
    const auto wanted = [&](int k, int) { return Case::kBatch == 1 || tile_[k]; };
    if (!mailbox_.Receive(tile_[0].index, wanted, values)) return false;
    tile_.ForData([&](int k, auto) { sums[k] = Case::Reduce(values[k], args_); });
    return true;
  }

 private:
  const Args& args_;
  Lane& lane_;
  RowTile<Case>& tile_;
  Mailbox<Case> mailbox_;
  Vec own_[Case::kBatch] = {};
};

// The tile is cut into a shard for each rank, which receives it from all, adds it up and sends the
// sum to all: the bytes of two_shot.h, in the same two halves of a mailbox slot. It is the sum that
// travels, since the residual and the weight are each rank's own. A rank keeps its own shard's in
// `output`, and a barrier of the block hands it from the workers that add to those that normalise.
template <typename Case>
class TwoShotSums {
 public:
  ALLFOLD_DEVICE TwoShotSums(const Args& args, Lane& lane, RowTile<Case>& tile)
      : args_(args), lane_(lane), tile_(tile), mailbox_(args, lane, false) {
    LoadInput();
    LoadTerm(WorkerIndex());
  }

  ALLFOLD_DEVICE void Send() {
    if (!lane_.ok()) return;
    tile_.Sweep([&] { LoadInput(); }, [&] { Scatter(); });
    // Nothing else depends on the world size, so one fast case has the code for 2, 4 and 8 ranks.
    if constexpr (!Case::kWhole) {
      Reduce<Case>();
    } else if (lane_.world() == 8) {
      Reduce<FastSum<typename Case::Format, 8, false>>();
    } else if (lane_.world() == 4) {
      Reduce<FastSum<typename Case::Format, 4, false>>();
    } else if (lane_.world() == 2) {
      Reduce<FastSum<typename Case::Format, 2, false>>();
    }
    tile_.Rewind();  // Working out the places again leaves their registers to the terms.
  }
  ALLFOLD_DEVICE void Settle() const { Sync(); }

  ALLFOLD_DEVICE void Load() const {}

  ALLFOLD_DEVICE bool Get(Vec (&sums)[Case::kBatch]) {
    if (!lane_.ok()) return false;
    typename Mailbox<Case>::Source sources[Case::kBatch];
    tile_.ForData([&](int k, auto at) {
      const int owner = OwnerOf(at.index);
      if (owner == args_.rank) {
        sums[k] = tile_.Get(args_.output, at);
      } else {
        sources[k] = {owner, shard() + at.index - owner * shard()};
      }
    });
    return Mailbox<Case>(args_, lane_, false).ReceiveEach(sources, sums);
  }

 private:
  ALLFOLD_DEVICE uint32_t shard() const { return args_.row_cut.shard.value; }
  ALLFOLD_DEVICE int OwnerOf(uint32_t index) const {
    return static_cast<int>(args_.row_cut.shard.Divide(index));
  }

  ALLFOLD_DEVICE void LoadInput() {
    tile_.ForData([&](int k, auto at) {
      if (OwnerOf(at.index) != args_.rank) own_[k] = tile_.Get(args_.input, at);
    });
  }

  // This rank's own term of a sum in its shard.
  ALLFOLD_DEVICE void LoadTerm(uint32_t index) {
    place_ = tile_.Find(index < shard() ? args_.rank * shard() + index : tile_.size());
    term_ = place_ ? tile_.Get(args_.input, place_) : Vec{};
  }

  ALLFOLD_DEVICE void Scatter() const {
    tile_.ForData([&](int k, auto at) {
      const int owner = OwnerOf(at.index);
      const int distance = owner - args_.rank + (owner < args_.rank ? lane_.world() : 0);
      if (distance != 0) mailbox_.Send(distance, at.index - owner * shard(), own_[k]);
    });
  }

  template <typename Ranks>
  ALLFOLD_DEVICE void Reduce() {
    Mailbox<Batched<Ranks, 1>> mailbox(args_, lane_, false);
    ALLFOLD_NO_UNROLL
    for (uint32_t index = WorkerIndex(); index < shard(); LoadTerm(index)) {
      if (place_) {
        Vec terms[1][Ranks::kSlots];
        ALLFOLD_UNROLL
        for (Vec& term : terms[0]) term = term_;
        if (!mailbox.Receive(index, [](int, int) { return true; }, terms)) return;
        const Vec sum = Ranks::Reduce(terms[0], args_);
        mailbox.SendToAll(shard() + index, sum);
        tile_.Set(args_.output, place_, sum);
      }
      index += Case::kWorkers;
      if (index >= shard()) return;
    }
  }

  const Args& args_;
  Lane& lane_;
  RowTile<Case>& tile_;
  Mailbox<Case> mailbox_;  // For the scatter. Each later step makes its own, to spare registers.
  Vec own_[Case::kBatch] = {};
  typename RowTile<Case>::Place place_;
  Vec term_{};
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_ROW_PUSH_H_
