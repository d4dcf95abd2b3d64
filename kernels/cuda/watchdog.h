// Bounds a wait, and tells the host why a call failed.
#ifndef ALLFOLD_KERNELS_CUDA_WATCHDOG_H_
#define ALLFOLD_KERNELS_CUDA_WATCHDOG_H_

#include <cstdint>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/machine.h"

namespace allfold::gpu {

// Stops the other threads and every later kernel. The host hears only of the first fault.
ALLFOLD_DEVICE_COLD void ReportFault(const Args& args, Fault fault, int peer,
                                     Vec peer_signature = {}) {
  if (FetchOr(&args.state->progress.failed, 1) != 0) return;
  Status& status = *args.status;
  StoreRelaxed(&status.peer, peer);
  StoreRelaxed(&status.own_signature, args.signature);
  StoreRelaxed(&status.peer_signature, peer_signature);
  Fence();
  StoreRelaxed(&status.fault, static_cast<uint32_t>(fault));
}

// One thread's watch over one wait. Until a wait is long, it costs an increment a poll.
class Watchdog {
 public:
  // A rank with no header is the cause of a timeout. One whose data is late may only be waiting for
  // that one, so those waits go on this much longer: about a tenth of a second.
  static constexpr uint32_t kBlameDelay = 100;

  ALLFOLD_DEVICE bool IsDue() { return ++polls_ % kPollsPerCheck == 0; }

  // Call when due.
  ALLFOLD_DEVICE bool GivesUp(const Args& args, int missing, uint32_t extra_ticks) {
    start_ = Check(args, polls_, start_, missing, extra_ticks);
    return start_ == 0;
  }

 private:
  // Returns when the wait started, or 0 to give up.
  static ALLFOLD_DEVICE_COLD uint32_t Check(const Args& args, uint32_t polls, uint32_t start,
                                            int missing, uint32_t extra_ticks) {
    const auto now = static_cast<uint32_t>(Nanoseconds() >> kTickShift) | 1;
    if (LoadRelaxed(&args.state->progress.failed) != 0) return 0;
    if (polls % kPollsPerHostCheck == 0 && LoadRelaxed(&args.status->abort) != 0) {
      StoreRelaxed(&args.state->progress.failed, 1);
      return 0;
    }
    if (start == 0) return now;
    // Signed, as the clock may be set back.
    const auto waited = static_cast<int32_t>(now - start);
    if (waited <= static_cast<int32_t>(args.timeout_ticks + extra_ticks)) return start;
    ReportFault(args, Fault::kTimeout, missing);
    return 0;
  }

  static constexpr uint32_t kPollsPerCheck = 64;
  static constexpr uint32_t kPollsPerHostCheck = 2048;  // About a millisecond; it crosses PCIe.

  uint32_t polls_ = 0;
  uint32_t start_ = 0;
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_WATCHDOG_H_
