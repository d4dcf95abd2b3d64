// One-shot push all-reduce: each rank sends its whole input to every peer, and reduces what it
// receives. One trip over the links. A thread writes only the vectors that it has itself read, so
// the output may be the input.
#ifndef ALLFOLD_KERNELS_CUDA_ONE_SHOT_H_
#define ALLFOLD_KERNELS_CUDA_ONE_SHOT_H_

#include <cstdint>

#include "kernels/cuda/push.h"
#include "kernels/cuda/tile.h"

namespace allfold::gpu {

template <typename Case>
struct OneShot {
  static constexpr uint32_t kWorkers = Case::kWorkers;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    using Buffer = Span<Case::kWhole>;
    const Tile tile(args, 1);
    const Buffer input = Buffer(args.input, args.bytes).From(tile.first).Now();
    const Buffer output = Buffer(args.output, args.bytes).From(tile.first).Now();
    if (WorkerIndex() == 0) {
      Prefetch(args.output);
      Prefetch(args.input);
    }
    Lane lane(args, shared, Case::World(args), /*fetch=*/false);
    Mailbox<Case> mailbox(args, lane, Case::NeedsEveryBit(args));
    Push<Case> push(args, mailbox, input, tile.vectors);
    lane.Enter();
    if (lane.ok()) {
      push.SendToAll();
      push.ReduceAll([&](int, uint32_t at, Vec result) { output.Set(at, result); });
    }
    lane.Leave([&] { PoisonTiles<Case::kWhole>(args, 1); });
  }
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_ONE_SHOT_H_
