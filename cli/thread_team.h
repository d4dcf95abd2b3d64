// How ranks that are threads of one process meet without the library.
#ifndef ALLFOLD_CLI_THREAD_TEAM_H_
#define ALLFOLD_CLI_THREAD_TEAM_H_

#include <atomic>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

namespace allfold::cli {

class ThreadTeam {
 public:
  explicit ThreadTeam(int size) : values_(size) {}

  // Runs `body(rank)` on a thread for each rank, then rethrows the first failure that is not just
  // the echo of another.
  void Run(const std::function<void(int)>& body);

  // These throw once a rank has failed, so no thread waits for one that is gone.
  void Barrier();
  std::vector<double> Gather(int rank, double value);

  bool failed() const { return failed_; }

 private:
  void Fail(bool is_echo);

  std::vector<double> values_;
  std::atomic<size_t> arrived_ = 0;
  std::atomic<unsigned> round_ = 0;
  std::atomic<bool> failed_ = false;
  std::mutex mutex_;
  std::exception_ptr cause_;
  std::exception_ptr echo_;
};

}  // namespace allfold::cli

#endif  // ALLFOLD_CLI_THREAD_TEAM_H_
