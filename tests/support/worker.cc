// A worker process: runs its ranks' part of each scenario that the team is given.
#include <allfold.h>
#include <dlfcn.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <thread>
#include <vector>

#include "tests/support/check.h"
#include "tests/support/rank.h"
#include "tests/support/team.h"
#include "tests/support/usage.h"

namespace allfold::multirank {
namespace {

void SetUcxEnvironment(const Layout& layout) {
  setenv("UCX_NET_DEVICES", layout.networked ? "eth0" : "lo", 1);
  const char* const prefix = std::getenv("DEV_UCX_PREFIX");
  if (prefix != nullptr && access(Text(prefix, "/.complete").c_str(), F_OK) == 0) {
    setenv("ALLFOLD_UCX_LIBRARY", Text(prefix, "/lib/libucp.so.0").c_str(), 0);
  }
}

void SetEnvironment(const Layout& layout, int process) {
  SetUcxEnvironment(layout);
  // Ranks that share a context need a hardware queue each, and must not load a kernel while a
  // peer's waits for them. The others keep CUDA's default, as users do, and so start sooner.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", layout.ranks_per_process() > 1 ? "32" : "8", 1);
  setenv("CUDA_MODULE_LOADING", layout.ranks_per_process() > 1 ? "EAGER" : "LAZY", 1);
  if (layout.route != Route::kNccl) return;
  setenv("NCCL_HOSTID", Text("machine", process).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  setenv("NCCL_RAS_ENABLE", "0", 1);
  setenv("NCCL_DEBUG", "WARN", 0);
}

bool CanRun(const Layout& layout) {
  if (layout.route == Route::kUcx) return std::getenv("ALLFOLD_UCX_LIBRARY") != nullptr;
  if (layout.on_gpu() && allfold_device_count() == 0) return false;
  return layout.route != Route::kNccl || std::getenv("ALLFOLD_NCCL_LIBRARY") != nullptr ||
         dlopen("libnccl.so.2", RTLD_LAZY) != nullptr;
}

void RunRanks(std::deque<Rank>& ranks, void (*body)(Rank&)) {
  std::vector<std::jthread> threads;
  threads.reserve(ranks.size());
  for (Rank& rank : ranks) threads.emplace_back([&rank, body] { rank.Run(body); });
}

}  // namespace

int RunWorker(char** arguments) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const auto next = [&arguments] { return std::stoi(*arguments++); };
  const Layout layout{.route = static_cast<Route>(next()),
                      .processes = next(),
                      .ranks = next(),
                      .networked = next() != 0,
                      .spread = static_cast<Spread>(next())};
  const int process = next();
  auto orders = static_cast<uint32_t>(next());
  Board& board = *Board::Map(kBoardDescriptor);
  ReportTo(board);
  SetEnvironment(layout, process);
  if (!CanRun(layout)) {
    board.report.Ring();
    return kSkipStatus;
  }

  const int first_rank = process * layout.ranks_per_process();
  std::deque<Rank> ranks;
  for (int i = 0; i < layout.ranks_per_process(); ++i) {
    ranks.emplace_back(board, layout, first_rank + i);
  }
  // ThreadSanitizer starts a thread of its own with the program's first.
  std::jthread([] {}).join();

  for (;; ++orders) {
    while (board.order.count() == orders) board.order.Await(orders);
    if (board.scenario == kDismissal) return 0;
    const Usage before = Usage::Measure(false);
    RunRanks(ranks, Scenarios()[board.scenario].body);
    // CUDA and NCCL keep what they acquire on first use, so there only the leak tests can tell.
    if (!layout.on_gpu()) RequireNoMoreHandles(before);
    board.seats[first_rank].finished = true;
    board.report.Ring();
  }
}

}  // namespace allfold::multirank
