// Two-shot all-reduce for large messages, ordered by barriers so that no data is polled or emptied.
//
// Each rank's header says where its buffers are, if the peers have them mapped. All ranks see the
// same answers, so all take the same way, and a graph gains or loses the direct one without
// being captured again.
//
// Direct. Rank r reads shard r of every input and writes it to every output. The headers show that
// the peers' earlier kernels have finished; a barrier at the end, that no one still touches this
// rank's buffers. Only one thread in the world touches an index, so the output may be the input.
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
// Each way lets the next kernel start only near its end. Blocks that wait beside running ones make
// the GPU put two running blocks on one multiprocessor, which halves their bandwidth.
#ifndef ALLFOLD_KERNELS_CUDA_CHUNKED_H_
#define ALLFOLD_KERNELS_CUDA_CHUNKED_H_

#include <cstdint>

#include "kernels/cuda/case.h"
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
    Vec offered{};
    Lane lane(args, shared, Case::World(args), [&] { offered = Offer(args); });
    const Chunked self(args, lane);
    const bool direct = self.Negotiate(offered, shared);
    if (direct) {
      self.Direct(shared);
    } else if (args.push) {
      self.Pushed();
    } else {
      self.Staged();
    }
    lane.Leave([&] {
      if (IsRegistered(args) && !lane.is_barred()) lane.Withdraw();
      PoisonTiles<Case::kWhole>(args, lane.world());
    });
  }

 private:
  using Buffer = Span<Case::kWhole>;
  static constexpr int kSlots = Case::kSlots;

  // Nothing is polled here, so there are registers for more bytes in flight.
  using Deep = Batched<Case, Case::kWhole && kSlots == kMaxRanks ? 2 : Case::kBatch>;
  static constexpr int kBatch = Deep::kBatch;
  struct ByWarp : Deep {
    static constexpr uint32_t kWorkers = kWarpSize;
  };

  ALLFOLD_DEVICE Chunked(const Args& args, Lane& lane) : args_(args), lane_(lane) {}

  // For thread d, this rank's buffers as the rank d on sees them. The table is written by the host,
  // and by remap_check.h, whose kernel has ended before this one starts.
  static ALLFOLD_DEVICE Vec Offer(const Args& args) {
    if (!IsRegistered(args) || IsWorker()) return {};
    SyncWarp();  // After the ticket, so that the host waits for whoever saw an entry that it
                 // clears.
    const uint32_t rank = (args.rank + ThreadIndex()) % Case::World(args);
    const Region& input = args.state->regions[args.input_region.index];
    const Region& output = args.state->regions[args.output_region.index];
    const uint64_t input_key = LoadAcquire(&input.key);
    const uint64_t output_key = LoadAcquire(&output.key);
    if (input_key != args.input_region.key || output_key != args.output_region.key) return {};
    // This rank's own address in the table may be a second mapping, which the kernels before and
    // after this one would not be coherent with.
    if (ThreadIndex() == 0) return {BitCast<uint64_t>(args.input), BitCast<uint64_t>(args.output)};
    return {input.addresses[rank] + args.input_region.offset,
            output.addresses[rank] + args.output_region.offset};
  }

  static ALLFOLD_DEVICE bool IsRegistered(const Args& args) {
    return args.input_region.key != 0 && args.output_region.key != 0;
  }

  // Enters the lane. Returns whether every rank, this one included, offered its buffers.
  ALLFOLD_DEVICE bool Negotiate(Vec offered, Shared& shared) const {
    const Vec received = lane_.Enter(offered);
    if (!IsRegistered(args_)) return false;
    bool refused = false;
    if (ThreadIndex() < static_cast<uint32_t>(lane_.world())) {
      const Vec buffers = ThreadIndex() == 0 ? offered : received;
      refused = offered.lo == 0 || buffers.lo == 0;
      shared.inputs[lane_.RankAt(static_cast<int>(ThreadIndex()))] =
          BitCast<const char*>(buffers.lo);
      shared.outputs[ThreadIndex()] = BitCast<char*>(buffers.hi);
    }
    return !SyncAny(refused || !lane_.ok());
  }

  ALLFOLD_DEVICE void Direct(const Shared& shared) const {
    const uint32_t number = lane_.NextBarrier();
    if (IsWorker()) ReduceDirectly(shared);
    AllowNextKernel();
    if (!lane_.Barrier(number)) return;
    // A peer that fails may poison its input, which a third rank may then have read.
    if (lane_.is_speaker() && lane_.world() > 2) lane_.AwaitFlag(number);
    if (BlockIndex() == 0 && ThreadIndex() == 0) Add(&args_.state->progress.direct_calls, 1);
  }

  // The warps take batches in turn, from one round into the next, so that all have as much to do.
  ALLFOLD_DEVICE void ReduceDirectly(const Shared& shared) const {
    constexpr uint32_t kSpan = kBatch * kWarpSize;
    const uint32_t end = (args_.cut.piece + kSpan - 1) / kSpan * kSpan;
    uint32_t index = WorkerIndex() / kWarpSize * kSpan + WorkerIndex() % kWarpSize;
    ALLFOLD_NO_UNROLL
    for (uint32_t round = 0; round < args_.cut.rounds; ++round, index -= end) {
      const Shard shard = OwnShard(round);
      ALLFOLD_NO_UNROLL
      for (; index < end; index += kBatch * (ThreadCount() - kWarpSize)) {
        ReduceBatch<ByWarp>(
            shard, index,
            [&](int rank, uint32_t i) { return Of(shared.inputs[rank], shard).Get(i); },
            [&](uint32_t i, Vec result) {
              ALLFOLD_UNROLL
              for (int distance = 0; distance < kSlots; ++distance) {
                if (distance < lane_.world()) Of(shared.outputs[distance], shard).Set(i, result);
              }
            });
      }
    }
  }

  ALLFOLD_DEVICE void Pushed() const {
    const Tile tile(args_, lane_.world());
    Mailbox<Case> mailbox(args_, lane_, Case::NeedsEveryBit(args_));
    TwoShotPush<Case>(args_, lane_, mailbox, tile,
                      Buffer(args_.input, args_.bytes).From(tile.first))
        .Run(Buffer(args_.output, args_.bytes).From(tile.first));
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
    const Shard shard = OwnShard(round);
    const auto get = [&](int rank, uint32_t i) {
      return rank == args_.rank ? Of(args_.input, shard).Get(i) : Load(Staging(0, round, rank, i));
    };
    const auto set = [&](uint32_t i, Vec result) {
      Store(Staging(0, round, args_.rank, i), result);
      Of(args_.output, shard).Set(i, result);
    };
    ForEachBatch<Deep>(shard.vectors, [&](uint32_t index) {
      ReduceBatch<Deep>(shard, index, get, set);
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

  struct Shard {
    uint64_t first;
    uint32_t vectors;
  };
  ALLFOLD_DEVICE Shard OwnShard(uint32_t round) const {
    const Cut& cut = args_.cut;
    const Tile tile(args_, round, lane_.world());
    return {tile.first + uint64_t{cut.piece} * args_.rank, tile.VectorsOfShard(cut, args_.rank)};
  }
  ALLFOLD_DEVICE Buffer Of(const char* buffer, const Shard& shard) const {
    return Buffer(buffer, args_.bytes).From(shard.first);
  }

  template <typename Batch, typename Get, typename Set>
  ALLFOLD_DEVICE void ReduceBatch(const Shard& shard, uint32_t index, Get get, Set set) const {
    Vec values[kBatch][kSlots] = {};
    ForBatch<Batch>(index, shard.vectors, [&](int k, uint32_t i) {
      ALLFOLD_UNROLL
      for (int rank = 0; rank < kSlots; ++rank) {
        if (rank < lane_.world()) values[k][rank] = get(rank, i);
      }
    });
    ForBatch<Batch>(index, shard.vectors,
                    [&](int k, uint32_t i) { set(i, Case::Reduce(values[k], args_)); });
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
