// Bounds a wait, tells the host why a call failed, and adds up how long each peer is waited for.
#ifndef ALLFOLD_KERNELS_CUDA_WATCHDOG_H_
#define ALLFOLD_KERNELS_CUDA_WATCHDOG_H_

#include <cstdint>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/machine.h"

namespace allfold::gpu {

// Stops the other threads and every later kernel. The host hears only of the first fault, whose
// details `describe` writes.
template <typename Describe>
ALLFOLD_DEVICE void ReportFault(const Args& args, Fault fault, Describe describe) {
  if (FetchOr(&args.state->progress.failed, 1) != 0) return;
  describe(*args.status);
  Fence();
  StoreRelaxed(&args.status->fault, static_cast<uint32_t>(fault));
}

// Of a lane for messages, in the workspace `distance` on.
ALLFOLD_DEVICE PipeControl& PipeControlOf(const Args& args, int distance, uint32_t lane) {
  return *reinterpret_cast<PipeControl*>(args.workspaces[distance] +
                                         (args.pipes.offset + lane * args.pipes.lane_bytes));
}

// One thread's watch over one wait. Until a wait is long, it costs an increment a poll.
class Watchdog {
 public:
  ALLFOLD_DEVICE bool IsDue() { return __builtin_expect(++polls_ % kPollsPerCheck, 1) == 0; }

  // Whether it has been due before.
  ALLFOLD_DEVICE bool is_long() const { return start_ != 0; }

  // Call when due.
  ALLFOLD_DEVICE bool GivesUp(const Args& args, int missing, Wait wait) {
    start_ = wait == Wait::kHeader ? Check<true>(args, polls_, start_, missing, wait)
                                   : Check<false>(args, polls_, start_, missing, wait);
    return start_ == 0;
  }

 private:
  // Returns when the wait started, or 0 to give up. Only a wait for a peer's arrival has more to
  // do, and the others' callers have no registers to spare.
  template <bool kForArrival>
  static ALLFOLD_DEVICE_COLD uint32_t Check(const Args& args, uint32_t polls, uint32_t start,
                                            int missing, Wait wait) {
    if (kForArrival && BlockIndex() == 0) Charge(args, missing, start != 0);
    const auto now = static_cast<uint32_t>(Nanoseconds() >> kTickShift) | 1;
    if (LoadRelaxed(&args.state->progress.failed) != 0) return 0;
    if (polls % kPollsPerHostCheck == 0 && LoadRelaxed(&args.status->abort) != 0) {
      StoreRelaxed(&args.state->progress.failed, 1);
      return 0;
    }
    if (start == 0) return now;
    // Signed, as the clock may be set back.
    const auto waited = static_cast<int32_t>(now - start);
    const auto kind = static_cast<uint32_t>(wait);
    const uint32_t delay = kForArrival ? 0 : kChainDelay + kind * kBlameDelay;
    if (waited <= static_cast<int32_t>(args.timeout_ticks + delay)) return start;
    if (polls % kPollsPerHostCheck != 0) return start;
    const bool chained = kForArrival && missing != args.rank && AwaitsMessage(args, missing);
    if (chained && waited <= static_cast<int32_t>(args.timeout_ticks + kChainDelay)) return start;
    if ((LoadRelaxed(&args.status->deferred) >> kind & 1) != 0) {
      StoreRelaxed(&args.status->overdue[kind], 1);
      return start;
    }
    ReportFault(args, chained ? Fault::kChainedTimeout : Fault::kTimeout,
                [&](Status& status) { StoreRelaxed(&status.peer, missing); });
    return 0;
  }

  // Every call has a block 0, in which one thread waits for each peer's header. Two may wait for a
  // peer's messages, and then store the same sum.
  static ALLFOLD_DEVICE void Charge(const Args& args, int peer, bool goes_on) {
    const uint64_t now = Nanoseconds();
    uint64_t* const until = &args.state->waited_until[peer];
    const uint64_t time = now - LoadAcquire(until);
    StoreRelaxed(until, now);
    if (!goes_on || static_cast<int64_t>(time) <= 0) return;
    const uint64_t sum = LoadAcquire(&args.state->waited[peer]) + time;
    StoreRelaxed(&args.state->waited[peer], sum);
    StoreRelaxed(&args.status->waited[peer], sum);
  }

  static ALLFOLD_DEVICE bool AwaitsMessage(const Args& args, int peer) {
    const int distance = peer - args.rank + (peer < args.rank ? args.world : 0);
    return LoadRelaxed(&PipeControlOf(args, distance, 0).long_waits) != kNoLongWait;
  }

  static constexpr uint32_t kChainDelay = 500;  // See core/call/message.h.
  // Each kind of wait goes on this much longer than the one before can: about a tenth of a second.
  static constexpr uint32_t kBlameDelay = 100;
  static constexpr uint32_t kPollsPerCheck = 64;
  static constexpr uint32_t kPollsPerHostCheck = 2048;  // About a millisecond; it crosses PCIe.

  uint32_t polls_ = 0;
  uint32_t start_ = 0;
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_WATCHDOG_H_
