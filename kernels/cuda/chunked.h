// Two-shot all-reduce for large messages, ordered by barriers so that no data is polled or emptied.
//
// A call goes direct (direct.h) if every rank's buffers are registered, and else in one of two
// ways.
//
// Pushed. As two_shot.h, for a message that is small enough.
//
// Staged. Chunks pass through a pipeline with a barrier after each step. In step s a block
//   - stores the shards of chunk s into the peers' staging buffer s % 2,
//   - reduces its shard of chunk s - 1, and leaves the result in its own place in that buffer,
//   - reads the peers' results for chunk s - 2.
// A place is written in one step, read in the next and written again in the one after. Across calls
// the same holds: the last reduction precedes the last barrier, and the first result follows the
// first barrier of the next call. So step 0 need not wait for the headers.
//
// Each way lets the next kernel start only near its end, when all peers' blocks are running. Blocks
// that wait beside running ones make the GPU put two running blocks on one multiprocessor, which
// halves their bandwidth.
#ifndef ALLFOLD_KERNELS_CUDA_CHUNKED_H_
#define ALLFOLD_KERNELS_CUDA_CHUNKED_H_

#include <cstdint>

#include "kernels/cuda/case.h"
#include "kernels/cuda/direct.h"
#include "kernels/cuda/lane.h"
#include "kernels/cuda/span.h"
#include "kernels/cuda/tile.h"
#include "kernels/cuda/two_shot.h"

namespace allfold::gpu {

template <typename Case>
class Chunked {
 public:
  static constexpr uint32_t kWorkers = Case::kWorkers;
  static constexpr bool kAlwaysLoops = true;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    Direct<Deep> direct(args, shared);
    Lane lane(args, shared, Case::World(args), [&](const Lane& early) { direct.Prepare(early); });
    const auto poison = [&] {
      if (direct.is_registered() && !lane.is_barred()) lane.Withdraw();
      PoisonTiles<Case::kWhole>(args, lane.world());
    };
    if (direct.Negotiate(lane)) [[likely]] {
      direct.Run(lane);
      return lane.Leave(poison);
    }
    const Chunked self(args, lane);
    args.push ? self.Pushed() : self.Staged();
    lane.Leave(poison);
  }

 private:
  using Buffer = Span<Case::kWhole>;
  static constexpr int kSlots = Case::kSlots;

  // Nothing is polled here, so there are registers for more bytes in flight.
  using Deep = Batched<Case, Case::kWhole && kSlots == kMaxRanks ? 2 : Case::kBatch>;
  static constexpr int kBatch = Deep::kBatch;

  ALLFOLD_DEVICE Chunked(const Args& args, Lane& lane) : args_(args), lane_(lane) {}

  ALLFOLD_DEVICE void Pushed() const {
    const Tile tile(args_, lane_.world());
    Mailbox<Case> mailbox(args_, lane_, Case::NeedsEveryBit(args_));
    TwoShotPush<Case>(args_, lane_, mailbox, tile,
                      Buffer(args_.input, args_.bytes).From(tile.first))
        .Run(Buffer(args_.output, args_.bytes).From(tile.first));
    Sync();  // A worker with no data has waited for no peer.
    AllowNextKernel();
  }

  ALLFOLD_DEVICE void Staged() const {
    if (lane_.is_barred()) return;
    ALLFOLD_NO_UNROLL
    for (uint32_t step = 0;; ++step) {
      if (step < args_.cut.rounds) Scatter(step);
      if (step >= 1 && step <= args_.cut.rounds) ReduceStaged(step - 1);
      if (step > args_.cut.rounds) AllowNextKernel();
      if (step >= 2) Gather(step - 2);
      if (step > args_.cut.rounds || !lane_.Barrier()) return;
    }
  }

  ALLFOLD_DEVICE void Scatter(uint32_t round) const {
    const Tile tile(args_, round, lane_.world());
    const Buffer input = Buffer(args_.input, args_.bytes).From(tile.first);
    CopyPeersShards(
        tile, [&](int, uint32_t, uint32_t at) { return input.Get(at); },
        [&](int distance, uint32_t i, uint32_t, Vec value) {
          Store(Staging(distance, round, args_.rank, i), value);
        });
  }

  ALLFOLD_DEVICE void ReduceStaged(uint32_t round) const {
    const Shard<Deep> shard(args_, round);
    const auto get = [&](int rank, uint32_t i) {
      return rank == args_.rank ? shard.Of(args_.input).Get(i) : Load(Staging(0, round, rank, i));
    };
    const auto set = [&](uint32_t i, Vec result) {
      Store(Staging(0, round, args_.rank, i), result);
      shard.Of(args_.output).Set(i, result);
    };
    ForEachBatch<Deep>(shard.vectors, [&](uint32_t index) {
      shard.ReduceBatch(args_, index, get, set);
      return true;
    });
  }

  ALLFOLD_DEVICE void Gather(uint32_t round) const {
    const Tile tile(args_, round, lane_.world());
    const Buffer output = Buffer(args_.output, args_.bytes).From(tile.first);
    CopyPeersShards(
        tile,
        [&](int distance, uint32_t i, uint32_t) {
          return Load(Staging(distance, round, lane_.RankAt(distance), i));
        },
        [&](int, uint32_t, uint32_t at, Vec value) { output.Set(at, value); });
  }

  // The functions get the peer's distance, the index in its shard and the index in the tile.
  template <typename Get, typename Set>
  ALLFOLD_DEVICE void CopyPeersShards(const Tile& tile, Get get, Set set) const {
    ForEachBatch<Deep>(args_.cut.piece, [&](uint32_t index) {
      Vec values[kBatch][kSlots] = {};
      ForPeersShards<Deep>(args_, lane_, tile, index,
                           [&](int k, int distance, uint32_t i, uint32_t at) {
                             values[k][distance] = get(distance, i, at);
                           });
      ForPeersShards<Deep>(args_, lane_, tile, index,
                           [&](int k, int distance, uint32_t i, uint32_t at) {
                             set(distance, i, at, values[k][distance]);
                           });
      return true;
    });
  }

  // A vector of the place that `writer` has in a round's staging buffer, `distance` ranks on.
  ALLFOLD_DEVICE Vec* Staging(int distance, uint32_t round, int writer, uint32_t index) const {
    const uint32_t place =
        (round % 2 * lane_.world() + writer) * args_.layout.stage_vectors + index;
    return lane_.At<Vec>(distance, args_.layout.staging_offset + place * uint32_t{sizeof(Vec)});
  }

  const Args& args_;
  Lane& lane_;
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_CHUNKED_H_
