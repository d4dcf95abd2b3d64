// Child processes that are signalled and stopped together, with all that they start.
#ifndef ALLFOLD_CLI_PROCESS_GROUP_H_
#define ALLFOLD_CLI_PROCESS_GROUP_H_

#include <sys/types.h>

#include <csignal>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace allfold::cli {

using Environment = std::vector<std::pair<std::string, std::string>>;

// The command was not found, or could not be executed.
class ExecError : public std::system_error {
 public:
  using std::system_error::system_error;
};

// Throws std::system_error with errno if `result` is negative, and otherwise returns it.
int CheckSystem(int result, const char* what);

// Replaces this process with `command`, searching PATH. Returns errno if that fails.
int Exec(const std::vector<std::string>& command);

// The group's leader is a keeper process that waits on a pipe from us. If we die, even by SIGKILL,
// the pipe closes and the keeper kills the group. It also keeps the group's number from being
// reused. Orphans are reparented to us, so Stop finds those that left the group too.
//
// Only for a process with one thread and no other children.
class ProcessGroup {
 public:
  ProcessGroup();
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  ~ProcessGroup();  // Leaves members that still run alone.

  // The child gets `added` on top of our environment, and `mask` as its signal mask.
  pid_t Start(const std::vector<std::string>& command, const Environment& added,
              const sigset_t& mask) const;

  void Signal(int signal) const;

  // Sends `signal` (0 for none), and SIGKILL to whatever is left after a few seconds.
  void Stop(int signal) const;

 private:
  pid_t keeper_ = -1;
  int lifeline_ = -1;
};

}  // namespace allfold::cli

#endif  // ALLFOLD_CLI_PROCESS_GROUP_H_
