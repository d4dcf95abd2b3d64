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

// One worker's part. Making it starts the first loads.
template <typename Case>
class TwoShotPush {
 public:
  using Buffer = Span<Case::kWhole>;

  ALLFOLD_DEVICE TwoShotPush(const Args& args, Lane& lane, Mailbox<Case>& mailbox, const Tile& tile,
                             Buffer input)
      : args_(args), lane_(lane), tile_(tile), input_(input), mailbox_(mailbox) {
    if (IsWorker()) Fetch(WorkerIndex());
  }

  ALLFOLD_DEVICE void Run(Buffer output) {
    if (!lane_.ok()) return;
    ForEachBatch<Case>(args_.cut.piece, [&](uint32_t index) {
      if (index != WorkerIndex()) Fetch(index);
      ForPeersShards<Case>(args_, lane_, tile_, index,
                           [&](int k, int distance, uint32_t i, uint32_t) {
                             mailbox_.Send(distance, i, values_[k][distance]);
                           });
      return true;
    });
    Push<Case> own(args_, mailbox_, input_.From(OwnStart()),
                   tile_.VectorsOfShard(args_.cut, args_.rank));
    own.ReduceAll([&](int, uint32_t i, Vec result) {
      mailbox_.SendToAll(args_.cut.piece + i, result);
      output.Set(OwnStart() + i, result);
    });
    if (lane_.ok()) Gather(args_, mailbox_, tile_, output);
  }

 private:
  static constexpr uint32_t kWorkers = Case::kWorkers;

  ALLFOLD_DEVICE uint32_t OwnStart() const { return args_.rank * args_.cut.piece; }

  ALLFOLD_DEVICE void Fetch(uint32_t index) {
    ForPeersShards<Case>(
        args_, lane_, tile_, index,
        [&](int k, int distance, uint32_t, uint32_t at) { values_[k][distance] = input_.Get(at); });
  }

  static ALLFOLD_DEVICE void Gather(const Args& args, Mailbox<Case>& mailbox, const Tile& tile,
                                    Span<Case::kWhole> output) {
    ForEachBatch<Case>(args.cut.piece, [&](uint32_t index) {
      const auto place = [&](int k, int peer) {
        return peer * args.cut.piece + index + k * kWorkers;
      };
      const auto wanted = [&](int k, int peer) {
        return (k == 0 || index + k * kWorkers < args.cut.piece) && place(k, peer) < tile.vectors;
      };
      Vec values[Case::kBatch][Case::kSlots];
      if (!mailbox.Receive(args.cut.piece + index, wanted, values)) return false;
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

  const Args& args_;
  Lane& lane_;
  Tile tile_;
  Buffer input_;
  Mailbox<Case>& mailbox_;
  Vec values_[Case::kBatch][Case::kSlots];
};

template <typename Case>
struct TwoShot {
  static constexpr uint32_t kWorkers =
      !Case::kLoops && Case::kSlots == kMaxRanks ? kRoomyWorkers : Case::kWorkers;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    using Buffer = Span<Case::kWhole>;
    const Tile tile(args, Case::World(args));
    const Buffer input = Buffer(args.input, args.bytes).From(tile.first).Now();
    const Buffer output = Buffer(args.output, args.bytes).From(tile.first).Now();
    Lane lane(args, shared, Case::World(args));
    Mailbox<Case> mailbox(args, lane, Case::NeedsEveryBit(args));
    TwoShotPush<Case> push(args, lane, mailbox, tile, input);
    lane.Greet();
    push.Run(output);
    lane.AwaitGreetings();
    lane.Leave([&] { PoisonTiles<Case::kWhole>(args, lane.world()); });
  }
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_TWO_SHOT_H_
