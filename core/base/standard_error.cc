#include "core/base/standard_error.h"

#include <pthread.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <ctime>

namespace allfold {

// The signal is sent to the thread that writes. It is blocked there, and taken before it can act.
void WriteToStandardError(const std::string& text) {
  sigset_t pipe;
  sigset_t previous;
  sigset_t pending;
  sigemptyset(&pipe);
  sigaddset(&pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &pipe, &previous);
  sigpending(&pending);
  const bool failed = std::fputs(text.c_str(), stderr) < 0 || std::fflush(stderr) != 0;
  if (failed && errno == EPIPE && sigismember(&pending, SIGPIPE) == 0) {
    const timespec no_wait{};
    sigtimedwait(&pipe, nullptr, &no_wait);
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

}  // namespace allfold
