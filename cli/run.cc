// allfold run: starts a command once for each rank, and watches over the ranks.
#include <allfold.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "cli/options.h"
#include "cli/process_group.h"
#include "client/api.h"

namespace allfold::cli {
namespace {

std::string NewIdText() {
  constexpr std::string_view kDigits = "0123456789abcdef";
  const allfold_unique_id id = client::NewId();
  std::string text;
  for (const uint8_t byte : id.bytes) text.append({kDigits[byte >> 4], kDigits[byte & 15]});
  return text;
}

int FreeLoopbackPort() {
  constexpr const char* kFailure = "cannot find a free port for MASTER_PORT";
  const int probe = CheckSystem(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), kFailure);
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof(address);
  CheckSystem(bind(probe, reinterpret_cast<sockaddr*>(&address), size), kFailure);
  CheckSystem(getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size), kFailure);
  close(probe);
  return ntohs(address.sin_port);
}

std::vector<pid_t> StartRanks(const RunOptions& options, const ProcessGroup& group,
                              const sigset_t& mask) {
  const std::string size = std::to_string(options.ranks);
  const Environment common = {
      {"ALLFOLD_ID", NewIdText()},  {"ALLFOLD_WORLD_SIZE", size},
      {"WORLD_SIZE", size},         {"LOCAL_WORLD_SIZE", size},
      {"MASTER_ADDR", "127.0.0.1"}, {"MASTER_PORT", std::to_string(FreeLoopbackPort())},
  };
  std::vector<pid_t> ranks;
  for (int rank = 0; rank < options.ranks; ++rank) {
    Environment added = common;
    for (const char* name : {"ALLFOLD_RANK", "ALLFOLD_LOCAL_RANK", "RANK", "LOCAL_RANK"}) {
      added.emplace_back(name, std::to_string(rank));
    }
    ranks.push_back(group.Start(options.command, added, mask));
  }
  return ranks;
}

// Names the failure, and returns the status that a shell would give it.
int ReportFailure(int rank, int status) {
  if (WIFEXITED(status)) {
    std::fprintf(stderr, "allfold: rank %d exited with status %d\n", rank, WEXITSTATUS(status));
    return WEXITSTATUS(status);
  }
  const int signal = WTERMSIG(status);
  std::fprintf(stderr, "allfold: rank %d was killed by signal %d (%s)\n", rank, signal,
               strsignal(signal));
  return 128 + signal;
}

int Supervise(const ProcessGroup& group, std::vector<pid_t> ranks, const sigset_t& handled) {
  bool told_to_end = false;
  for (size_t running = ranks.size(); running > 0;) {
    const int signal = sigwaitinfo(&handled, nullptr);
    if (signal == SIGTSTP) {
      group.Signal(SIGSTOP);
      raise(SIGSTOP);
    } else if (signal > 0 && signal != SIGCHLD) {
      group.Signal(signal);
      told_to_end = told_to_end || signal == SIGINT || signal == SIGTERM;
    }
    int status = 0;
    for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto rank = std::ranges::find(ranks, child);
      if (rank == ranks.end()) continue;  // An orphan that we adopted.
      *rank = 0;
      --running;
      if (status == 0) continue;
      const int exit_status = ReportFailure(static_cast<int>(rank - ranks.begin()), status);
      // A second signal would cut short the clean-up that the first one started.
      group.Stop(told_to_end ? 0 : SIGTERM);
      return exit_status;
    }
  }
  return 0;
}

}  // namespace

int Execute(const RunOptions& options) {
  // Blocked from before the first rank starts, so that none is missed. SIGPIPE is among them
  // because a closed standard error must not kill us while there are ranks to stop.
  sigset_t handled;
  sigemptyset(&handled);
  for (const int signal :
       {SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2}) {
    sigaddset(&handled, signal);
  }
  sigset_t original;
  sigprocmask(SIG_BLOCK, &handled, &original);
  std::signal(SIGCHLD, SIG_DFL);  // Had our parent ignored it, the exit statuses would be lost.

  const ProcessGroup group;
  try {
    return Supervise(group, StartRanks(options, group, original), handled);
  } catch (const ExecError& error) {
    std::fprintf(stderr, "allfold: %s\n", error.what());
    group.Stop(SIGTERM);
    return error.code().value() == ENOENT ? 127 : 126;
  } catch (...) {
    group.Stop(SIGTERM);
    throw;
  }
}

}  // namespace allfold::cli
