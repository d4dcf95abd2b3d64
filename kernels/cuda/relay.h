// Large calls whose workspaces are in host memory, where every access crosses the link. A mailbox
// would cross it to write a vector, for each poll, and to empty it. Here a rank writes a vector
// once, however many peers need it, each of those reads it once, and only flags are polled.
//
// A chunk passes through stages, each of which reads what the peers wrote in the one before. In
// step s a block does stage k of chunk s - k * lag, and then arrives at a barrier. With a lag of 1
// it waits there. With 2 only the speakers do, while the workers do the next step, so that the link
// is never idle. Either way a step follows all that the peers did `lag` steps earlier.
//
// The staging area is [2 parities][kRelayBuffers][W writers] slots. A slot is read `lag` steps
// after it was written, and may be written again `lag` steps after that, so four buffers are
// enough. The ticket's parity keeps calls apart (lane.h), so step 0 need not wait for the headers.
// No other kernel uses the staging area of such a workspace.
//
// A vector of the input is read by the thread that writes that vector of the output, or in an
// earlier step, so the output may be the input. The link sets the pace, so no type has kernels of
// its own.
#ifndef ALLFOLD_KERNELS_CUDA_RELAY_H_
#define ALLFOLD_KERNELS_CUDA_RELAY_H_

#include <cstdint>

#include "kernels/cuda/case.h"
#include "kernels/cuda/exchange.h"
#include "kernels/cuda/lane.h"
#include "kernels/cuda/relay_plan.h"
#include "kernels/cuda/span.h"
#include "kernels/cuda/tile.h"

namespace allfold::gpu {

// Enters the lane, and calls action(stage, round) for each stage of each round.
template <typename Action>
ALLFOLD_DEVICE void ForEachStage(const Args& args, Lane& lane, uint32_t stages, Action action) {
  lane.Enter();
  if (lane.is_barred()) return;
  const uint32_t lag = RelayLag(args);
  const uint32_t last = args.cut.rounds - 1 + (stages - 1) * lag;
  // Warps start at different stages, so that both directions of the link are in use at once.
  const uint32_t first = ThreadIndex() / kWarpSize + BlockIndex();
  ALLFOLD_NO_UNROLL
  for (uint32_t step = 0;; ++step) {
    ALLFOLD_NO_UNROLL
    for (uint32_t turn = 0; turn < stages && IsWorker(); ++turn) {
      const uint32_t stage = (first + turn) % stages;
      const uint32_t round = step - stage * lag;  // It wraps until the stage has begun.
      if (round < args.cut.rounds) action(stage, round);
    }
    if (step == last) return;
    const bool awaited = step + lag <= last;
    const Lane::Flags flags = awaited ? lane.NextBarrier() : Lane::Flags{};
    if (!lane.Agree()) return;
    if (awaited && lane.is_speaker()) lane.SwapFlags(flags);
    if (lag == 1 && !lane.Agree()) return;
  }
}

// The slots of one round. What is meant for one rank lies in its workspace, and what is meant for
// all in the writer's.
class RelaySlots {
 public:
  ALLFOLD_DEVICE RelaySlots(const Args& args, const Lane& lane, uint32_t round)
      : lane_(lane),
        bytes_(RelaySlotVectors(args.layout) * sizeof(Vec)),
        offset_(args.layout.staging_offset +
                (lane.parity() * kRelayBuffers + round % kRelayBuffers) * lane.world() * bytes_) {}

  // For the rank `distance` on, or with 0 for all.
  ALLFOLD_DEVICE void Write(int distance, uint32_t index, Vec value) const {
    StoreRelaxed(At(distance, lane_.rank()) + index, value);
  }

  ALLFOLD_DEVICE Vec Read(int writer, bool for_all, uint32_t index) const {
    const int distance = writer - lane_.rank() + (writer < lane_.rank() ? lane_.world() : 0);
    return LoadRelaxed(At(for_all ? distance : 0, writer) + index);
  }

 private:
  ALLFOLD_DEVICE Vec* At(int distance, int writer) const {
    return lane_.At<Vec>(distance, offset_ + writer * bytes_);
  }

  const Lane& lane_;
  uint32_t bytes_;
  uint32_t offset_;
};

// The all-reduce. Each rank writes the peers' shards, reduces its own and writes the result, and
// reads the peers' results. Two ranks move no more bytes if each writes its whole input and reduces
// all of it, which takes one stage fewer.
class RelayAllReduce {
 public:
  static constexpr uint32_t kWorkers = General::kWorkers;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    Lane lane(args, shared, args.world);
    const uint32_t shards = RelayShards(args.world);
    ForEachStage(args, lane, shards == 1 ? 2 : 3, [&](uint32_t stage, uint32_t round) {
      const RelayAllReduce chunk(args, lane, round, shards);
      ForEachBatch<General>(args.cut.piece, [&](uint32_t index) {
        if (stage == 0) chunk.Write(index);
        if (stage == 1) chunk.Reduce(index);
        if (stage == 2) chunk.ReadResults(index);
        return true;
      });
    });
    lane.Leave([&] { PoisonTiles<false>(args, shards); });
  }

 private:
  ALLFOLD_DEVICE RelayAllReduce(const Args& args, const Lane& lane, uint32_t round, uint32_t shards)
      : args_(args),
        lane_(lane),
        whole_(shards == 1),
        tile_(args, round, shards),
        slots_(args, lane, round) {}

  ALLFOLD_DEVICE Span<false> input() const {
    return Span<false>(args_.input, args_.bytes).From(tile_.first);
  }
  ALLFOLD_DEVICE Span<false> output() const {
    return Span<false>(args_.output, args_.bytes).From(tile_.first);
  }

  ALLFOLD_DEVICE void Write(uint32_t index) const {
    if (!whole_) {
      CopyShards(
          index, [&](int, uint32_t at) { return input().Get(at); },
          [&](int distance, uint32_t, Vec value) { slots_.Write(distance, index, value); });
    } else if (index < tile_.vectors) {
      slots_.Write(0, index, input().Get(index));
    }
  }

  ALLFOLD_DEVICE void Reduce(uint32_t index) const {
    const uint32_t at = (whole_ ? 0 : args_.rank * args_.cut.piece) + index;
    if (at >= tile_.vectors) return;
    Vec values[kMaxRanks] = {};
    ALLFOLD_UNROLL
    for (int rank = 0; rank < kMaxRanks; ++rank) {
      if (rank >= args_.world) break;
      values[rank] = rank == args_.rank ? input().Get(at) : slots_.Read(rank, whole_, index);
    }
    const Vec result = General::Reduce(values, args_);
    if (!whole_) slots_.Write(0, index, result);
    output().Set(at, result);
  }

  ALLFOLD_DEVICE void ReadResults(uint32_t index) const {
    CopyShards(
        index,
        [&](int distance, uint32_t) { return slots_.Read(lane_.RankAt(distance), true, index); },
        [&](int, uint32_t at, Vec value) { output().Set(at, value); });
  }

  // One vector of each peer's shard. The functions get its distance, and the index in the tile.
  template <typename Get, typename Set>
  ALLFOLD_DEVICE void CopyShards(uint32_t index, Get get, Set set) const {
    Vec values[kMaxRanks];
    ForPeersShards<General>(
        args_, lane_, tile_, index,
        [&](int, int distance, uint32_t, uint32_t at) { values[distance] = get(distance, at); });
    ForPeersShards<General>(
        args_, lane_, tile_, index,
        [&](int, int distance, uint32_t, uint32_t at) { set(distance, at, values[distance]); });
  }

  const Args& args_;
  const Lane& lane_;
  bool whole_;
  Tile tile_;
  RelaySlots slots_;
};

// The collectives of exchange.h. The senders write their parts, and the receivers read them.
template <bool kReduces>
class RelayExchange {
 public:
  static constexpr uint32_t kWorkers = General::kWorkers;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    Lane lane(args, shared, args.world);
    ForEachStage(args, lane, 2, [&](uint32_t stage, uint32_t round) {
      const Tile tile(args, round, 1);
      const RelaySlots slots(args, lane, round);
      if (stage == 0 && Copy::Sends(args, args.rank)) Write(args, lane, tile, slots);
      if (stage == 1 && Receives(args, args.rank)) Read(args, tile, slots);
    });
    lane.Leave([&] {
      if constexpr (!kReduces) {
        Copy::Poison(args);
      } else if (Receives(args, args.rank)) {
        PoisonTiles<false>(args, 1);
      }
    });
  }

 private:
  static ALLFOLD_DEVICE bool IsForAll(const Args& args) {
    return args.input_stride == 0 && args.receiver < 0;
  }

  static ALLFOLD_DEVICE void Write(const Args& args, const Lane& lane, const Tile& tile,
                                   const RelaySlots& slots) {
    const int end = IsForAll(args) ? 1 : args.world;
    ALLFOLD_NO_UNROLL
    for (int distance = IsForAll(args) ? 0 : 1; distance < end; ++distance) {
      if (!Receives(args, lane.RankAt(distance))) continue;
      const Span<false> part = PartFor(args, lane.RankAt(distance), tile);
      ForEachBatch<General>(tile.vectors, [&](uint32_t i) {
        slots.Write(distance, i, part.Get(i));
        return true;
      });
    }
  }

  static ALLFOLD_DEVICE void Read(const Args& args, const Tile& tile, const RelaySlots& slots) {
    ForEachBatch<General>(tile.vectors, [&](uint32_t i) {
      const Vec own = Copy::Sends(args, args.rank) ? PartFor(args, args.rank, tile).Get(i) : Vec{};
      Vec values[kMaxRanks];
      ALLFOLD_UNROLL
      for (int sender = 0; sender < kMaxRanks; ++sender) {
        const bool crosses = sender != args.rank && Copy::Sends(args, sender);
        values[sender] = crosses ? slots.Read(sender, IsForAll(args), i) : own;
      }
      if constexpr (kReduces) {
        Span<false>(args.output, args.bytes).From(tile.first).Set(i, General::Reduce(values, args));
      } else {
        const Copy::Place place(args, tile.first + i);
        ALLFOLD_UNROLL
        for (int sender = 0; sender < kMaxRanks; ++sender) {
          if (Copy::Sends(args, sender)) place.Put(args, sender, values[sender]);
        }
      }
      return true;
    });
  }
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_RELAY_H_
