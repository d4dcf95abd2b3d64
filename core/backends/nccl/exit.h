// Keeps background threads from using CUDA or NCCL while exit() takes those apart.
#ifndef ALLFOLD_CORE_BACKENDS_NCCL_EXIT_H_
#define ALLFOLD_CORE_BACKENDS_NCCL_EXIT_H_

#include <atomic>
#include <chrono>

namespace allfold::nccl {

// While one lives, exit() waits for it, for a few seconds at most.
class ExitGuard {
 public:
  ExitGuard();
  ExitGuard(const ExitGuard&) = delete;
  ExitGuard& operator=(const ExitGuard&) = delete;
  ~ExitGuard();

  // Installs the wait, at most once for each argument. Exit handlers run last to first, so it must
  // be installed again when NCCL has started and installed its own.
  static void Install(bool nccl_has_started);

  static bool Exiting();

  // Sleeps until `roused`, which it resets, or until the process exits, but for at most `limit`.
  static void Nap(std::chrono::milliseconds limit, std::atomic<bool>& roused);
  static void Rouse(std::atomic<bool>& roused);

  // Lets exit() go on, and sleeps until the process ends. Only for a thread that has a guard.
  [[noreturn]] static void Park();
};

}  // namespace allfold::nccl

#endif  // ALLFOLD_CORE_BACKENDS_NCCL_EXIT_H_
