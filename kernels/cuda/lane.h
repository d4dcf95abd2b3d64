// One call on one lane: what every collective kernel does besides moving data.
//
// Tickets. A block takes its lane's next ticket before it lets the next kernel start, so tickets
// follow stream order. The host closes a lane with an atomic on the same word: a block either got
// in before, and is waited for, or sees the closed bit and keeps off the workspace.
//
// Headers. Once the previous kernel has finished, a block sends each peer a header, and it does not
// finish before it has each peer's. So when a lane starts call n + 2, every peer has started n + 1
// and therefore finished n: anything indexed by the ticket's parity is free again. A header's slot
// holds call n - 2 until call n arrives, so a short tag tells them apart for ever. Each 8-byte word
// carries the tag, as no wider access is atomic. Every algorithm starts with the same header in the
// same place, so ranks that disagree on the call always find out.
//
// The one thing taken on trust, as CUDA's own stream order does, is that a kernel's writes are
// performed at system scope by the time the next kernel on that GPU passes its dependency wait.
//
// Barriers order accesses within a kernel, by release and acquire at system scope. A peer is at
// most one barrier ahead, so a flag is compared for equality with two values and may wrap.
//
// Failure. A thread that gives up sends nothing more, but still attends its block's barriers.
#ifndef ALLFOLD_KERNELS_CUDA_LANE_H_
#define ALLFOLD_KERNELS_CUDA_LANE_H_

#include <cstdint>

#include "kernels/cuda/fold.h"
#include "kernels/cuda/layout.h"
#include "kernels/cuda/machine.h"
#include "kernels/cuda/watchdog.h"
#include "kernels/signature.h"

namespace allfold::gpu {

// Thread 0 keeps the ticket, and thread d speaks to the peer d ranks on.
class Lane {
 public:
  // Returns once the input may be read. What is done before Enter overlaps the ticket's latency.
  // A kernel that reads only the first of its arguments is quicker if it does not `fetch` them.
  ALLFOLD_DEVICE Lane(const Args& args, Shared& shared, int world, bool fetch = true)
      : args_(args), shared_(shared), world_(world), left_(Pinned(&state().left)) {
    TakeTicket(fetch);
    AwaitTurn();
  }

  // prepare(lane) runs while the previous kernel may still run, so it reads nothing that a kernel
  // writes. In the first warp it follows the taking of the ticket.
  template <typename Prepare>
  ALLFOLD_DEVICE Lane(const Args& args, Shared& shared, int world, Prepare prepare)
      : args_(args), shared_(shared), world_(world), left_(Pinned(&state().left)) {
    TakeTicket(/*fetch=*/true);
    if (!IsWorker()) {
      if (ThreadIndex() == 0) shared_.ticket = ticket_;
      SyncWarp();
      ticket_ = shared_.ticket;
      SyncWarp();
    }
    prepare(*this);
    AwaitTurn();
  }

  // Joins the block, and has the speakers swap headers while the workers go on.
  ALLFOLD_DEVICE void Enter() {
    Greet();
    AwaitGreetings();
  }

  // Enter in halves, between which the workers' code may stand, if it has no barrier.
  ALLFOLD_DEVICE void Greet() {
    Header* const headers = Pinned(is_speaker() ? &peers_control().headers[0][rank()] : nullptr);
    Join();
    if (!ok_ || !is_speaker()) return;
    StoreRelaxed(&headers[parity() * kMaxRanks].signature, Tagged(args_.signature), hint());
  }
  ALLFOLD_DEVICE void AwaitGreetings() {
    if (!ok_ || !is_speaker()) return;
    const Vec* const signature = Pinned(&incoming().signature);
    for (Watchdog watchdog; !EndsWait(LoadRelaxed(signature, hint()), watchdog);) {
    }
  }

  // Where a speaker's headers lie. They may be found as soon as it has the ticket.
  struct Headers {
    Header* outgoing = nullptr;
    Header* incoming = nullptr;
  };
  ALLFOLD_DEVICE Headers FindHeaders() const {
    return is_speaker() ? Headers{Pinned(&outgoing()), Pinned(&incoming())} : Headers{};
  }

  // Enter with the second half of the header: each speaker offers `buffers` and gets its peer's,
  // which it may then access as the peer's earlier kernels left them. Not every call writes this
  // half, so the tag would not do: the receiver also empties it. The caller is to AllowNextKernel.
  ALLFOLD_DEVICE Vec Enter(const Headers& headers, Vec buffers) {
    const Vec signature = Tagged(args_.signature);
    const Vec offer = Tagged(buffers);
    Join</*kAllowsNext=*/false>();
    if (!ok_ || !is_speaker()) return {};
    StoreRelaxed(&headers.outgoing->signature, signature);
    StoreRelaxed(&headers.outgoing->buffers, offer);
    Header* const in = headers.incoming;
    Vec words;
    for (Watchdog watchdog;;) {
      const Vec found = LoadRelaxed(&in->signature);
      words = {LoadRelaxed(&in->buffers).lo, LoadAcquire(&in->buffers.hi)};
      const Vec rest = Untagged(words);
      const uint64_t amiss =
          (found.lo ^ signature.lo) | (found.hi ^ signature.hi) | (rest.lo | rest.hi) >> kTagShift;
      if (amiss == 0) break;
      if (!EndsWait(found, watchdog)) continue;
      if (ok_ && HasTag(words)) break;
      if (!ok_ || !KeepWaiting(watchdog, speaks_to())) return {};
    }
    StoreRelaxed(&in->buffers, {kEmpty, kEmpty});
    return Untagged(words);
  }

  ALLFOLD_DEVICE bool ok() const { return ok_; }
  ALLFOLD_DEVICE bool is_barred() const { return (failed_ | (ticket_ & kTicketClosed)) != 0; }
  ALLFOLD_DEVICE CacheHint hint() const { return args_.cache_hint; }
  ALLFOLD_DEVICE int world() const { return world_; }
  ALLFOLD_DEVICE int rank() const { return args_.rank; }
  ALLFOLD_DEVICE uint32_t parity() const { return ticket_ / kTicketStep % 2; }
  ALLFOLD_DEVICE bool is_speaker() const { return ThreadIndex() - 1 < world_ - 1U; }

  // The rank `distance` on from this one. Stores go round in this order, to use different links.
  ALLFOLD_DEVICE int RankAt(int distance) const {
    const int other = rank() + distance;
    return other < world_ ? other : other - world_;
  }

  ALLFOLD_DEVICE char* Workspace(int distance) const { return args_.workspaces[distance]; }

  // A place in this lane of that rank's workspace.
  template <typename T>
  ALLFOLD_DEVICE T* At(int distance, uint32_t offset) const {
    const uint32_t place = BlockIndex() * args_.layout.lane_bytes + offset;
    return reinterpret_cast<T*>(Workspace(distance) + place);
  }

  // Whether the whole block is still well.
  ALLFOLD_DEVICE bool Agree() { return ok_ = !SyncAny(!ok_); }

  // A speaker's part in one barrier.
  struct Flags {
    uint32_t number = 0;
    uint64_t* outgoing = nullptr;
    const uint64_t* incoming = nullptr;
  };
  ALLFOLD_DEVICE Flags NextBarrier() const {
    if (!is_speaker() || is_barred()) return {};
    return {FetchAdd(&state().barriers[ThreadIndex()], 1), Pinned(&peers_control().flags[rank()]),
            Pinned(&own_control().flags[speaks_to()])};
  }

  // What any rank's block did before it happens before what any does after. False on failure.
  ALLFOLD_DEVICE bool Barrier() { return Barrier(NextBarrier()); }
  ALLFOLD_DEVICE bool Barrier(const Flags& flags) {
    if (!Agree()) return false;
    if (is_speaker()) SwapFlags(flags);
    return Agree();
  }

  // For speakers. The second, called again after the barrier, notices a peer that has withdrawn
  // meanwhile.
  ALLFOLD_DEVICE void SwapFlags(const Flags& flags) {
    StoreRelease(flags.outgoing, flags.number);
    AwaitFlag(flags);
  }
  ALLFOLD_DEVICE void AwaitFlag(const Flags& flags) {
    for (Watchdog watchdog; ok_; KeepWaiting(watchdog, speaks_to())) {
      const uint64_t flag = LoadAcquire(flags.incoming);
      if (flag == flags.number || flag == static_cast<uint32_t>(flags.number + 1)) break;
    }
  }

  // Takes back the offer of this rank's buffers and its part in a barrier, before it poisons them.
  // A peer that comes late then leaves them alone, and one that saw the poison cannot succeed.
  ALLFOLD_DEVICE void Withdraw() const {
    if (is_speaker()) {
      StoreRelaxed(&outgoing().buffers, {kEmpty, kEmpty});
      StoreRelaxed(&peers_control().flags[rank()], kEmpty);
      Fence();
    }
    Sync();
  }

  // Call after each poll that found something missing; missing() says from which rank.
  template <typename Missing>
  ALLFOLD_DEVICE bool KeepWaitingFor(Watchdog& watchdog, Missing missing) {
    if (watchdog.IsDue() && watchdog.GivesUp(args_, missing(), Wait::kData)) ok_ = false;
    return ok_;
  }
  ALLFOLD_DEVICE bool KeepWaiting(Watchdog& watchdog, int missing) {
    return KeepWaitingFor(watchdog, [&] { return missing; });
  }

  // Ends the call. If it failed, the whole block first runs `poison`.
  template <typename Poison>
  ALLFOLD_DEVICE void Leave(Poison poison) {
    if (!Agree()) [[unlikely]] {
      poison();
      if (closed()) StoreRelaxed(&args_.status->closed_replays, 1);
      Sync();
    }
    if (ThreadIndex() != 0) return;
    if (!closed()) Add(left_, kTicketStep, hint());
    if (args_.eager) IncrementRelease(&progress().eager_blocks);
  }

 private:
  ALLFOLD_DEVICE void TakeTicket(bool fetch) {
    if (ThreadIndex() != 0) return;
    ticket_ = FetchAdd(&state().ticket, kTicketStep, hint());
    if (fetch) FetchArguments();
  }

  ALLFOLD_DEVICE void AwaitTurn() {
    WaitForPreviousKernel();
    if (ThreadIndex() == 0) failed_ = LoadRelaxed(&progress().failed, hint());
  }

  // Brings each line of the arguments into the cache, while the previous kernel still runs.
  ALLFOLD_DEVICE void FetchArguments() const {
    constexpr size_t kLineWords = 64 / sizeof(uint32_t);
    const auto words = BitCast<Elements<uint32_t, sizeof(Args) / sizeof(uint32_t)>>(args_);
    uint32_t mixed = words.at[words.kCount - 1];
    ALLFOLD_UNROLL
    for (size_t i = 0; i < words.kCount; i += kLineWords) mixed ^= words.at[i];
    shared_.unread = mixed;
  }

  ALLFOLD_DEVICE bool closed() const { return (ticket_ & kTicketClosed) != 0; }
  ALLFOLD_DEVICE int speaks_to() const { return RankAt(static_cast<int>(ThreadIndex())); }
  ALLFOLD_DEVICE Progress& progress() const { return args_.state->progress; }
  ALLFOLD_DEVICE LaneState& state() const { return progress().lanes[BlockIndex()]; }
  ALLFOLD_DEVICE LaneControl& own_control() const { return *At<LaneControl>(0, 0); }
  ALLFOLD_DEVICE LaneControl& peers_control() const {
    return *At<LaneControl>(static_cast<int>(ThreadIndex()), 0);
  }
  ALLFOLD_DEVICE Header& outgoing() const { return peers_control().headers[parity()][rank()]; }
  ALLFOLD_DEVICE Header& incoming() const { return own_control().headers[parity()][speaks_to()]; }

  // An open ticket is even, so a tag is never the top byte of kEmpty.
  ALLFOLD_DEVICE uint64_t tag() const { return ticket_ & 0xff; }
  ALLFOLD_DEVICE Vec Tagged(Vec words) const {
    return {words.lo | tag() << kTagShift, words.hi | tag() << kTagShift};
  }
  ALLFOLD_DEVICE Vec Untagged(Vec words) const {
    return {words.lo ^ tag() << kTagShift, words.hi ^ tag() << kTagShift};
  }
  ALLFOLD_DEVICE bool HasTag(Vec words) const {
    return words.lo >> kTagShift == tag() && words.hi >> kTagShift == tag();
  }

  template <bool kAllowsNext = true>
  ALLFOLD_DEVICE void Join() {
    if (ThreadIndex() == 0) {
      shared_.ticket = ticket_;
      // Not before the dependency wait: at most two kernels of a stream are then resident, and
      // ranks that share a GPU cannot crowd each other out.
      if (kAllowsNext) AllowNextKernel();
      shared_.failed = failed_;
    }
    Sync();
    if (kAllowsNext) AllowNextKernel();
    ticket_ = shared_.ticket;
    failed_ = shared_.failed;
    ok_ = !is_barred();
  }

  // Whether a poll ends the wait for a signature, in failure too: on another call's, or when it is
  // time to give up.
  ALLFOLD_DEVICE bool EndsWait(Vec found, Watchdog& watchdog) {
    const Vec expected = Tagged(args_.signature);
    if (found.lo == expected.lo && found.hi == expected.hi) [[likely]] {
      return true;
    }
    if (HasTag(found)) [[unlikely]] {
      ok_ = Agrees(args_, Untagged(found), ticket_);
      return true;
    }
    if (!watchdog.IsDue() || !watchdog.GivesUp(args_, speaks_to(), Wait::kHeader)) return false;
    ok_ = false;
    return true;
  }

  // Whether a signature that is not this rank's agrees with it. If not, it shows the host the
  // headers so far, a word at a time: any register that this takes is one that its caller must
  // spill.
  static ALLFOLD_DEVICE_COLD bool Agrees(const Args& args, Vec peers, uint32_t ticket) {
    if (Signature{args.signature.lo, args.signature.hi}.AgreesWith({peers.lo, peers.hi}))
      return true;
    ReportFault(args, Fault::kMismatch, [&](Status& status) {
      StoreRelaxed(&status.ticket, ticket);
      StoreRelaxed(&status.own_signature.lo, args.signature.lo);
      StoreRelaxed(&status.own_signature.hi, args.signature.hi);
      const uint32_t place =
          BlockIndex() * args.layout.lane_bytes + ticket / kTicketStep % 2 * sizeof(status.headers);
      ALLFOLD_NO_UNROLL
      for (uint32_t at = 0; at < sizeof(status.headers); at += sizeof(uint64_t)) {
        StoreRelaxed(
            reinterpret_cast<uint64_t*>(reinterpret_cast<char*>(status.headers) + at),
            LoadAcquire(reinterpret_cast<const uint64_t*>(args.workspaces[0] + (place + at))));
      }
    });
    return false;
  }

  const Args& args_;
  Shared& shared_;
  int world_;
  uint32_t* left_;
  uint32_t ticket_ = 0;  // Until Join, no worker has these two.
  uint32_t failed_ = 0;
  bool ok_ = true;
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_LANE_H_
