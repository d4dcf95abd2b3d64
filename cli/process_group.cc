#include "cli/process_group.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <thread>

namespace allfold::cli {
namespace {

constexpr std::chrono::seconds kGrace(3);
// A process that is stuck in a driver can outlast SIGKILL.
constexpr std::chrono::seconds kGiveUp(15);

pid_t ParentOf(pid_t process) {
  std::ifstream status("/proc/" + std::to_string(process) + "/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("PPid:")) return std::stoi(line.substr(5));
  }
  return -1;
}

std::vector<pid_t> Children() {
  std::vector<pid_t> children;
  const std::unique_ptr<DIR, int (*)(DIR*)> processes(opendir("/proc"), closedir);
  if (!processes) return children;
  while (const dirent* entry = readdir(processes.get())) {
    const auto process = static_cast<pid_t>(std::strtol(entry->d_name, nullptr, 10));
    if (process > 0 && ParentOf(process) == getpid()) children.push_back(process);
  }
  return children;
}

[[noreturn]] void Keep(int lifeline) {
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
  if (setpgid(0, 0) != 0) _exit(1);
  char unused = 0;
  while (read(lifeline, &unused, 1) < 0 && errno == EINTR) {
  }
  kill(0, SIGKILL);
  _exit(1);
}

// A process outside the terminal's foreground group is suspended when it reads, as a debugger's
// prompt does. Job control does not apply to one that has no controlling terminal.
void LeaveTerminal() {
  const int terminal = open("/dev/tty", O_RDWR | O_CLOEXEC);
  if (terminal >= 0) ioctl(terminal, TIOCNOTTY);
}

}  // namespace

int CheckSystem(int result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

int Exec(const std::vector<std::string>& command) {
  std::vector<std::string> words = command;
  std::vector<char*> argv(words.size() + 1, nullptr);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  execvp(words.at(0).c_str(), argv.data());
  return errno;
}

ProcessGroup::ProcessGroup() {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  std::array<int, 2> ends{};
  CheckSystem(pipe2(ends.data(), O_CLOEXEC), "cannot make a pipe");
  keeper_ = CheckSystem(fork(), "cannot start a process");
  if (keeper_ == 0) {
    close(ends[1]);
    Keep(ends[0]);
  }
  close(ends[0]);
  lifeline_ = ends[1];
  // Both sides make the group, since either may run first.
  CheckSystem(setpgid(keeper_, keeper_), "cannot make a process group");
}

ProcessGroup::~ProcessGroup() {
  if (waitpid(keeper_, nullptr, WNOHANG) == 0) {
    kill(keeper_, SIGKILL);
    waitpid(keeper_, nullptr, 0);
  }
  close(lifeline_);
}

pid_t ProcessGroup::Start(const std::vector<std::string>& command, const Environment& added,
                          const sigset_t& mask) const {
  // A successful exec closes this pipe; a failed one sends its errno.
  std::array<int, 2> ends{};
  CheckSystem(pipe2(ends.data(), O_CLOEXEC), "cannot make a pipe");
  const pid_t child = CheckSystem(fork(), "cannot start a process");
  int error = 0;
  if (child == 0) {
    setpgid(0, keeper_);
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // In case the command leaves the group.
    LeaveTerminal();
    for (const auto& [name, value] : added) setenv(name.c_str(), value.c_str(), 1);
    sigprocmask(SIG_SETMASK, &mask, nullptr);
    error = Exec(command);
    _exit(write(ends[1], &error, sizeof(error)) > 0 ? 127 : 126);
  }
  close(ends[1]);
  const bool failed = read(ends[0], &error, sizeof(error)) > 0;
  close(ends[0]);
  if (failed) throw ExecError(error, std::generic_category(), "cannot run '" + command[0] + "'");
  return child;
}

void ProcessGroup::Signal(int signal) const { kill(-keeper_, signal); }

void ProcessGroup::Stop(int signal) const {
  Signal(signal);
  Signal(SIGCONT);
  const auto start = std::chrono::steady_clock::now();
  std::vector<pid_t> told;
  bool killing = false;
  while (std::chrono::steady_clock::now() - start < kGiveUp) {
    while (waitpid(-1, nullptr, WNOHANG) > 0) {
    }
    std::vector<pid_t> left = Children();
    std::erase(left, keeper_);
    if (left.empty()) break;
    if (!killing && std::chrono::steady_clock::now() - start > kGrace) {
      killing = true;
      Signal(SIGKILL);
    }
    for (const pid_t child : left) {
      if (killing) {
        kill(child, SIGKILL);
      } else if (getpgid(child) != keeper_ && std::ranges::find(told, child) == told.end()) {
        kill(child, SIGTERM);
        told.push_back(child);
      }
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  if (!killing) Signal(SIGKILL);  // Needed where /proc does not show the members.
}

}  // namespace allfold::cli
