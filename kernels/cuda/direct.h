// The all-reduce on registered buffers, which the kernel of chunked.h tries first.
//
// Each rank's header says where its buffers are, if the peers have them mapped. All ranks see the
// same answers, so all take the same way, and a graph gains or loses the direct one without
// being captured again.
//
// Rank r reads shard r of every input and writes it to every output. The headers show that the
// peers' earlier kernels have finished; a barrier at the end, that no one still touches this rank's
// buffers. Only one thread in the world touches an index, so the output may be the input.
#ifndef ALLFOLD_KERNELS_CUDA_DIRECT_H_
#define ALLFOLD_KERNELS_CUDA_DIRECT_H_

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/case.h"
#include "kernels/cuda/lane.h"
#include "kernels/cuda/tile.h"

namespace allfold::gpu {

// Every thread of a block calls Prepare, Negotiate and, if that says so, Run. Up to a few MiB most
// of the time goes in steps that wait for each other, so all that can be is worked out beforehand.
template <typename Case>
class Direct {
 public:
  ALLFOLD_DEVICE Direct(const Args& args, Shared& shared) : args_(args), shared_(shared) {}

  ALLFOLD_DEVICE bool is_registered() const {
    return args_.input_region.key != 0 && args_.output_region.key != 0;
  }

  // While the previous kernel may still run.
  ALLFOLD_DEVICE void Prepare(const Lane& lane) {
    if (IsWorker()) {
      first_ = Shard<ByWarp>(args_, 0);
      first_.offset = Pinned(first_.offset);
      first_.vectors = Pinned(first_.vectors);
      return;
    }
    rank_ = Pinned((args_.rank + ThreadIndex()) % world());
    headers_ = lane.FindHeaders();
    if (is_registered()) LookUp();
  }

  // Enters the lane. Returns whether every rank, this one included, offered its buffers.
  ALLFOLD_DEVICE bool Negotiate(Lane& lane) const {
    const Vec offered = Offer();
    const Vec received = lane.Enter(headers_, offered);
    if (!is_registered()) return false;
    bool refused = false;
    if (ThreadIndex() < world()) {
      const Vec buffers = ThreadIndex() == 0 ? offered : received;
      refused = !offers_ || buffers.lo == 0;
      shared_.buffers.inputs[rank_] = BitCast<const char*>(buffers.lo);
      shared_.buffers.outputs[ThreadIndex()] = BitCast<char*>(buffers.hi);
    }
    return !SyncAny(refused || !lane.ok());
  }

  ALLFOLD_DEVICE void Run(Lane& lane) const {
    if (IsWorker()) Reduce();
    const Lane::Flags flags = lane.NextBarrier();
    AllowNextKernel();
    if (!lane.Barrier(flags)) return;
    // A peer that fails may poison its input, which a third rank may then have read.
    if (lane.is_speaker() && world() > 2) lane.AwaitFlag(flags);
    if (BlockIndex() == 0 && ThreadIndex() == 0) Add(&args_.state->progress.direct_calls, 1);
  }

 private:
  struct ByWarp : Case {
    static constexpr uint32_t kWorkers = kWarpSize;
  };

  ALLFOLD_DEVICE uint32_t world() const { return Case::World(args_); }

  // The table is written by the host, and by remap_check.h, whose kernel has ended before this one
  // starts. It is read after the ticket, so that the host waits for whoever saw an entry that it
  // clears. The threads share the two keys, to load them at once, and offer to all peers or to
  // none.
  ALLFOLD_DEVICE void LookUp() {
    const Region* const table = args_.state->regions;
    const RegionRef& checked = ThreadIndex() % 2 == 0 ? args_.input_region : args_.output_region;
    offers_ = SyncWarpAll(LoadAcquire(&table[checked.index].key) == checked.key);
    if (!offers_) return;
    bases_ = {table[args_.input_region.index].addresses[rank_],
              table[args_.output_region.index].addresses[rank_]};
  }

  ALLFOLD_DEVICE Vec Offer() const {
    if (!offers_) return {};
    // This rank's own address in the table may be a second mapping, which the kernels before and
    // after this one would not be coherent with.
    if (ThreadIndex() == 0) {
      return {BitCast<uint64_t>(args_.input), BitCast<uint64_t>(args_.output)};
    }
    return {bases_.lo + args_.input_region.offset, bases_.hi + args_.output_region.offset};
  }

  // The warps take batches in turn, from one round into the next, so that all have as much to do.
  ALLFOLD_DEVICE void Reduce() const {
    // Fewer ranks leave enough registers for a copy.
    const std::conditional_t<(Case::kSlots < kMaxRanks), PeerBuffers, PeerBuffers&> buffers =
        shared_.buffers;
    constexpr uint32_t kSpan = Case::kBatch * kWarpSize;
    const uint32_t end = (args_.cut.piece + kSpan - 1) / kSpan * kSpan;
    uint32_t index = WorkerIndex() / kWarpSize * kSpan + WorkerIndex() % kWarpSize;
    Shard<ByWarp> shard = first_;
    const auto get = [&](int rank, uint32_t i) { return shard.Of(buffers.inputs[rank]).Get(i); };
    const auto set = [&](uint32_t i, Vec result) {
      ALLFOLD_UNROLL
      for (uint32_t distance = 0; distance < Case::kSlots; ++distance) {
        if (distance < world()) shard.Of(buffers.outputs[distance]).Set(i, result);
      }
    };
    ALLFOLD_NO_UNROLL
    for (uint32_t next = 1;; shard = Shard<ByWarp>(args_, next++), index -= end) {
      ALLFOLD_NO_UNROLL
      for (; index < end; index += Case::kBatch * (ThreadCount() - kWarpSize)) {
        shard.ReduceBatch(args_, index, get, set);
      }
      if (next == args_.cut.rounds) return;
    }
  }

  const Args& args_;
  Shared& shared_;
  Shard<ByWarp> first_;  // For workers: that of the first round.
  // For thread d of the first warp: the rank d on, and where it sees this rank's two allocations.
  uint32_t rank_ = 0;
  Vec bases_ = {};
  bool offers_ = false;
  Lane::Headers headers_;
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_DIRECT_H_
