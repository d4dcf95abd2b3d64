#include "core/backends/nccl/exit.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

namespace allfold::nccl {
namespace {

constexpr auto kPatience = std::chrono::seconds(3);

// These have no destructors, so they last as long as any thread.
std::atomic<int> guards = 0;
std::atomic<bool> exiting = false;
std::atomic<pid_t> installer = 0;

void WaitForGuards() {
  // A forked child has the count but not the threads.
  if (getpid() != installer || exiting.exchange(true)) return;
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (guards > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

ExitGuard::ExitGuard() { ++guards; }

ExitGuard::~ExitGuard() { --guards; }

void ExitGuard::Install(bool nccl_has_started) {
  static std::array<std::atomic<bool>, 2> installed;
  installer = getpid();
  if (!installed[nccl_has_started ? 1 : 0].exchange(true)) (void)std::atexit(WaitForGuards);
}

bool ExitGuard::Exiting() { return exiting; }

void ExitGuard::Park() {
  --guards;
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

}  // namespace allfold::nccl
