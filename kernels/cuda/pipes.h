// Sends and receives a batch of messages, none of which waits for another link's.
//
// A message is cut into chunks by its size alone, and chunk c goes through lane c % lanes, so both
// ends agree however they batch their messages. Each message has a chunk 0, even if it is empty. A
// block has a thread for each link. In each step those poll, and the whole block then copies one
// chunk on every link that is ready. Blocks never wait for each other.
//
// - No chunk is read early. The sender's block fills a slot, meets, and stores its count with
//   release order. The receiver loads that with acquire order before its block meets and reads.
// - No slot is filled early, as the receiver's count travels back in the same way.
// - No mismatch passes. Each chunk carries its message's signature, which is checked before its
//   data is read. In lane 0 every message meets its own other end.
// - The counts have 64 bits and live in the workspace, so graphs use them as eager calls do, and a
//   restart resets them on both ends. Tickets only let the host close the lane, as in lane.h.
// - A peer says that it has departed only after its last kernel, so one more poll is final.
#ifndef ALLFOLD_KERNELS_CUDA_PIPES_H_
#define ALLFOLD_KERNELS_CUDA_PIPES_H_

#include <cstdint>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/machine.h"
#include "kernels/cuda/span.h"
#include "kernels/cuda/watchdog.h"
#include "kernels/signature.h"

namespace allfold::gpu {

constexpr uint64_t BytesOf(const Parcel& parcel) {
  return parcel.size % (uint64_t{1} << Signature::kCollectiveShift);
}

// Of each chunk but the last. A smaller one would not be worth its fence.
constexpr uint32_t ChunkBytes(const PipeLayout& pipes, uint64_t bytes) {
  constexpr uint64_t kLeastVectors = 512;
  const uint64_t even = DivideUp(VectorsIn(bytes), pipes.lanes * kLeastVectors) * kLeastVectors;
  return Min(even == 0 ? kLeastVectors : even, pipes.slot_vectors) * sizeof(Vec);
}

// One thread's walk through the chunks that this block has on one link.
class PipeEnd {
 public:
  ALLFOLD_DEVICE PipeEnd(const BatchArgs& args, uint32_t link, bool active)
      : args_(args),
        distance_(static_cast<int>(link / 2)),
        outgoing_(link % 2 != 0),
        parcel_(active ? args.starts[link] : 0),
        end_(active ? args.starts[link + 1] : 0) {
    FindParcel();
    if (!done()) count_ = LoadAcquire(own_count());
  }

  ALLFOLD_DEVICE bool done() const { return parcel_ == end_; }
  ALLFOLD_DEVICE bool failed() const { return failed_; }

  // Whether `chunk` may now be copied.
  ALLFOLD_DEVICE bool Poll(Chunk& chunk) {
    if (!IsReady()) {
      if (watchdog_.IsDue()) Watch();
      return false;
    }
    EndWait();

    const Parcel& parcel = args_.parcels[parcel_];
    const Vec signature = {parcel.kind & ~Parcel::kNanFilled, parcel.size};
    PipeControl& receiver = Control(outgoing_ ? distance_ : 0);
    const int sender = outgoing_ ? args_.rank : peer();
    const uint32_t slot = count_ % kPipeSlots;
    if (outgoing_) {
      StoreRelaxed(&receiver.signatures[sender][slot], signature);
    } else if (!Expects(signature, LoadRelaxed(&receiver.signatures[sender][slot]))) {
      return false;
    }
    chunk = {parcel.data + offset_,
             reinterpret_cast<Vec*>(&receiver + 1) +
                 (sender * kPipeSlots + slot) * uint64_t{args_.pipes.slot_vectors},
             static_cast<uint32_t>(Min(BytesOf(parcel) - offset_, chunk_bytes_))};
    return true;
  }

  // Once the block has copied that chunk, and met.
  ALLFOLD_DEVICE void Advance() {
    PipeControl& theirs = Control(distance_);
    StoreRelease(&(outgoing_ ? theirs.posted : theirs.taken)[args_.rank], ++count_);
    StoreRelaxed(own_count(), count_);
    offset_ += uint64_t{args_.pipes.lanes} * chunk_bytes_;
    if (offset_ < BytesOf(args_.parcels[parcel_])) return;
    ++parcel_;
    FindParcel();
  }

 private:
  ALLFOLD_DEVICE int peer() const { return (args_.rank + distance_) % args_.world; }
  ALLFOLD_DEVICE PipeControl& Control(int distance) const {
    return PipeControlOf(args_, distance, BlockIndex());
  }
  ALLFOLD_DEVICE uint64_t* own_count() const {
    return &(outgoing_ ? Control(0).sent : Control(0).received)[peer()];
  }

  // Moves on to one that has a chunk in this lane.
  ALLFOLD_DEVICE void FindParcel() {
    for (; !done(); ++parcel_) {
      const uint64_t bytes = BytesOf(args_.parcels[parcel_]);
      chunk_bytes_ = ChunkBytes(args_.pipes, bytes);
      offset_ = uint64_t{BlockIndex()} * chunk_bytes_;
      if (offset_ < bytes || BlockIndex() == 0) return;
    }
  }

  ALLFOLD_DEVICE bool IsReady() const {
    const uint64_t theirs =
        LoadAcquire(&(outgoing_ ? Control(0).taken : Control(0).posted)[peer()]);
    return outgoing_ ? count_ - theirs < kPipeSlots : count_ != theirs;
  }

  // Not after giving up: until they hear why, the peers must not blame this rank.
  ALLFOLD_DEVICE void EndWait() {
    if (watchdog_.is_long()) AddForPeers(&PipeControlOf(args_, 0, 0).long_waits, ~uint32_t{0});
    watchdog_ = {};
  }

  ALLFOLD_DEVICE void Watch() {
    PipeControl& first = PipeControlOf(args_, 0, 0);
    // Small messages use lane 0 alone, and the peer is not late while those move.
    const uint64_t lead = LoadAcquire(&(outgoing_ ? first.sent : first.received)[peer()]);
    if (lead != lead_) EndWait();
    lead_ = lead;
    if (!watchdog_.is_long()) AddForPeers(&first.long_waits, 1);
    failed_ = watchdog_.GivesUp(args_, peer(), Wait::kHeader);
    if (failed_ || LoadAcquire(&first.departed[peer()]) == kEmpty || IsReady()) return;
    ReportFault(args_, Fault::kDeparted,
                [&](Status& status) { StoreRelaxed(&status.peer, peer()); });
    failed_ = true;
  }

  ALLFOLD_DEVICE bool Expects(Vec own, Vec sent) {
    if (Signature{own.lo, own.hi}.AgreesWith({sent.lo, sent.hi})) return true;
    // Another lane may be holding a later message than lane 0, which finds the mismatch too.
    if (BlockIndex() == 0) {
      ReportFault(args_, Fault::kWrongMessage, [&](Status& status) {
        StoreRelaxed(&status.peer, peer());
        StoreRelaxed(&status.own_signature, own);
        StoreRelaxed(&status.headers[peer()].signature, sent);
      });
    }
    failed_ = true;
    return false;
  }

  const BatchArgs& args_;
  int distance_;
  bool outgoing_;
  bool failed_ = false;
  uint32_t parcel_;
  uint32_t end_;
  uint32_t chunk_bytes_ = 0;
  uint64_t offset_ = 0;
  uint64_t count_ = 0;  // Of the chunks on this pipe so far.
  uint64_t lead_ = 0;   // The same of lane 0, when last seen.
  Watchdog watchdog_;
};

struct SendReceive {
  static constexpr uint32_t kThreads = kManyWorkers;

  static ALLFOLD_DEVICE void Run(const BatchArgs& args, Shared& shared) {
    Progress& progress = args.state->progress;
    LaneState& lane = progress.lanes[kMaxLanes + BlockIndex()];
    if (ThreadIndex() == 0) {
      shared.ticket = FetchAdd(&lane.ticket, kTicketStep);
      shared.failed = LoadRelaxed(&progress.failed);
    }
    Sync();
    const bool closed = (shared.ticket & kTicketClosed) != 0;
    if (closed || shared.failed != 0 || !Move(args, shared)) Poison(args);
    Sync();
    if (ThreadIndex() != 0) return;
    Fence();
    closed ? StoreRelaxed(&args.status->closed_replays, 1) : Add(&lane.left, kTicketStep);
    if (args.eager) IncrementRelease(&progress.eager_blocks);
  }

 private:
  static constexpr int kBatch = 4;

  static ALLFOLD_DEVICE bool Move(const BatchArgs& args, Shared& shared) {
    const uint32_t links = 2 * args.world;
    const bool has_link = ThreadIndex() < links;
    PipeEnd end(args, ThreadIndex(), has_link);
    while (SyncAny(!end.done())) {
      Chunk chunk = {};
      bool ready = false;
      while (!SyncAny(ready || end.failed())) ready = !end.done() && end.Poll(chunk);
      if (has_link) shared.chunks[ThreadIndex()] = chunk;
      if (SyncAny(end.failed())) return false;
      for (uint32_t link = 0; link < links; ++link) Copy(shared.chunks[link], link % 2 != 0);
      Sync();
      if (ready) end.Advance();
    }
    return true;
  }

  static ALLFOLD_DEVICE void Copy(const Chunk chunk, bool outgoing) {
    const Span<false> data(chunk.data, chunk.bytes);
    const auto vectors = static_cast<uint32_t>(VectorsIn(chunk.bytes));
    for (uint32_t first = ThreadIndex(); first < vectors; first += kBatch * ThreadCount()) {
      Vec values[kBatch];
      ALLFOLD_UNROLL
      for (uint32_t k = 0, i = first; k < kBatch; ++k, i += ThreadCount()) {
        if (i < vectors) values[k] = outgoing ? data.Get(i) : LoadRelaxed(chunk.slot + i);
      }
      ALLFOLD_UNROLL
      for (uint32_t k = 0, i = first; k < kBatch; ++k, i += ThreadCount()) {
        if (i < vectors)
          outgoing ? StoreRelaxed(chunk.slot + i, values[k]) : data.Set(i, values[k]);
      }
    }
  }

  // This block's chunks, of every receive.
  static ALLFOLD_DEVICE_COLD void Poison(const BatchArgs& args) {
    for (uint32_t index = 0; index < args.starts[kMaxLinks]; ++index) {
      const Parcel& parcel = args.parcels[index];
      if ((parcel.kind & Parcel::kNanFilled) == 0) continue;
      const uint64_t bytes = BytesOf(parcel);
      const uint64_t chunk = ChunkBytes(args.pipes, bytes);
      for (uint64_t at = BlockIndex() * chunk; at < bytes; at += args.pipes.lanes * chunk) {
        const uint64_t size = Min(bytes - at, chunk);
        Span<false>(parcel.data + at, size).Poison(VectorsIn(size));
      }
    }
  }
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_PIPES_H_
