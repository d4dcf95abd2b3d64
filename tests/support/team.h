// The worker processes of one layout. They are new runs of this program, which itself never
// touches CUDA, and they serve one scenario after another because CUDA is slow to start.
#ifndef ALLFOLD_TESTS_SUPPORT_TEAM_H_
#define ALLFOLD_TESTS_SUPPORT_TEAM_H_

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/board.h"
#include "tests/support/hosts.h"
#include "tests/support/scenario.h"

namespace allfold::multirank {

inline constexpr const char* kWorkerFlag = "--worker";

struct Verdict {
  enum Kind : uint8_t { kPassed, kFailed, kSkipped };

  Kind kind = kPassed;
  std::string reason{};
};

class Team {
 public:
  explicit Team(const Layout& layout);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  // Runs one round of the scenario with this index. Unless it passes, all workers are killed, so
  // that the next one starts afresh.
  Verdict Run(int scenario, int round);

  // Lets the workers exit, which is when a sanitizer reports leaks.
  Verdict Dismiss();

 private:
  void Order(int scenario, int round);
  Verdict Supervise();
  Verdict Reap(int process);
  Verdict Abandon(Verdict verdict);
  void Start(int process);
  void Kill(int process);
  Seat& SeatOf(int process) { return board_->seats[process * layout_.ranks_per_process()]; }

  Layout layout_;
  std::optional<Hosts> hosts_;
  int descriptor_;
  Board* board_;
  std::vector<pid_t> workers_;  // 0 where there is none.
};

// A worker's main function, for the arguments that follow kWorkerFlag.
int RunWorker(char** arguments);

}  // namespace allfold::multirank

#endif  // ALLFOLD_TESTS_SUPPORT_TEAM_H_
