// Signals are the application's business: the library neither takes nor causes one.
#ifndef ALLFOLD_CORE_BASE_BLOCKED_SIGNALS_H_
#define ALLFOLD_CORE_BASE_BLOCKED_SIGNALS_H_

#include <pthread.h>

#include <csignal>

namespace allfold {

// Blocks all signals on this thread while it lives. A thread that is started meanwhile keeps them
// blocked.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

}  // namespace allfold

#endif  // ALLFOLD_CORE_BASE_BLOCKED_SIGNALS_H_
