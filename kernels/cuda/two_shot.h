// Two-shot push all-reduce: rank r receives shard r of every input, reduces it, and sends the
// result to every peer. Two trips over the links, with 2 / W of one-shot's bytes. The first trip
// uses the first `piece` vectors of each mailbox slot and the second the next. A thread handles the
// same index of every shard, and reads it before it writes it, so the output may be the input.
#ifndef ALLFOLD_KERNELS_CUDA_TWO_SHOT_H_
#define ALLFOLD_KERNELS_CUDA_TWO_SHOT_H_

#include <cstdint>

#include "kernels/cuda/push.h"
#include "kernels/cuda/tile.h"

namespace allfold::gpu {

template <typename Case>
struct TwoShot {
  static constexpr uint32_t kWorkers = Case::kWorkers;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    using Buffer = Span<Case::kWhole>;
    const Tile tile(args, Case::World(args));
    const Buffer input = Buffer(args.input, args.bytes).From(tile.first);
    const Buffer output = Buffer(args.output, args.bytes).From(tile.first);
    const uint32_t own = args.rank * args.piece;
    Lane lane(args, shared, Case::World(args));
    Mailbox<Case> mailbox(args, lane, Case::NeedsEveryBit(args));

    Vec values[Case::kBatch][Case::kSlots];
    const auto fetch = [&](uint32_t index) {
      ForPeersShards<Case>(
          args, lane, tile, index,
          [&](int k, int distance, uint32_t, uint32_t at) { values[k][distance] = input.Get(at); });
    };
    if (IsWorker()) fetch(WorkerIndex());
    Push<Case> push(args, mailbox, input.From(own), tile.VectorsOfShard(args, args.rank));
    lane.Enter();

    if (lane.ok()) {
      ForEachBatch<Case>(args.piece, [&](uint32_t index) {
        if (index != WorkerIndex()) fetch(index);
        ForPeersShards<Case>(args, lane, tile, index,
                             [&](int k, int distance, uint32_t i, uint32_t) {
                               mailbox.Send(distance, i, values[k][distance]);
                             });
        return true;
      });
      push.ReduceAll([&](int, uint32_t i, Vec result) {
        mailbox.SendToAll(args.piece + i, result);
        output.Set(own + i, result);
      });
    }
    if (lane.ok()) Gather(args, mailbox, tile, output);
    lane.Leave([&] { PoisonTiles<Case::kWhole>(args, lane.world()); });
  }

 private:
  static ALLFOLD_DEVICE void Gather(const Args& args, Mailbox<Case>& mailbox, const Tile& tile,
                                    Span<Case::kWhole> output) {
    ForEachBatch<Case>(args.piece, [&](uint32_t index) {
      const auto place = [&](int k, int peer) { return peer * args.piece + index + k * kWorkers; };
      const auto wanted = [&](int k, int peer) {
        return (k == 0 || index + k * kWorkers < args.piece) && place(k, peer) < tile.vectors;
      };
      Vec values[Case::kBatch][Case::kSlots];
      if (!mailbox.Receive(args.piece + index, wanted, values)) return false;
      ALLFOLD_UNROLL
      for (int k = 0; k < Case::kBatch; ++k) {
        ALLFOLD_UNROLL
        for (int peer = 0; peer < Case::kSlots; ++peer) {
          if (peer != args.rank && wanted(k, peer)) output.Set(place(k, peer), values[k][peer]);
        }
      }
      return true;
    });
  }
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_TWO_SHOT_H_
