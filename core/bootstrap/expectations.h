// What the control plane's tests share.
#ifndef ALLFOLD_CORE_BOOTSTRAP_EXPECTATIONS_H_
#define ALLFOLD_CORE_BOOTSTRAP_EXPECTATIONS_H_

#include <dirent.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <functional>
#include <string>
#include <thread>
#include <utility>

#include "core/bootstrap/test_ranks.h"

namespace allfold::bootstrap {

inline constexpr std::chrono::milliseconds kShort(300);

inline void ExpectError(ErrorCode code, int rank, const std::string& text,
                        const std::function<void()>& action) {
  try {
    action();
    ADD_FAILURE() << "no error, but wanted: " << text;
  } catch (const Error& error) {
    const std::string message = error.what();
    EXPECT_TRUE(error.code() == code && error.rank() == rank &&
                message.find(text) != std::string::npos)
        << "got code " << static_cast<int>(error.code()) << ", rank " << error.rank() << ": "
        << message << "\nwanted code " << static_cast<int>(code) << ", rank " << rank << ": "
        << text;
  }
}

inline bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

// Throws the failure that is about to reach `health`.
inline void AwaitFailure(const Health& health) {
  Eventually([&] { return health.failed(); });
  health.Check();
}

inline int CountEntries(const char* folder) {
  DIR* const listing = opendir(folder);
  int count = 0;
  while (readdir(listing) != nullptr) ++count;
  closedir(listing);
  return count;
}

// Runs `body` in a child process, which does not outlive the test.
class Process {
 public:
  explicit Process(const std::function<void()>& body) : pid_(fork()) {
    if (pid_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    EXPECT_NO_THROW(body());
    (void)fflush(stdout);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() {
    if (pid_ <= 0) return;
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  void AwaitStop() const {
    siginfo_t info{};
    waitid(P_PID, pid_, &info, WSTOPPED | WEXITED | WNOWAIT);
  }

  // Wakes the process if it is stopped, and says whether it then ends with no failure.
  bool Passes() {
    int status = -1;
    kill(pid_, SIGCONT);
    waitpid(std::exchange(pid_, -1), &status, 0);
    return status == 0;
  }

 private:
  pid_t pid_;
};

// The parameter is an ID's address. Each test also checks that no descriptor or thread is left.
class TransportTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    std::thread([] {}).join();  // ThreadSanitizer starts one of its own beside the first.
    descriptors_ = CountEntries("/proc/self/fd");
    threads_ = CountEntries("/proc/self/task");
  }

  void TearDown() override {
    EXPECT_EQ(CountEntries("/proc/self/fd"), descriptors_);
    EXPECT_TRUE(Eventually([&] { return CountEntries("/proc/self/task") <= threads_; }));
  }

 private:
  int descriptors_ = 0;
  int threads_ = 0;
};

inline auto Transports() { return testing::Values("", "127.0.0.1"); }

inline std::string TransportName(const testing::TestParamInfo<const char*>& info) {
  return *info.param == '\0' ? "Unix" : "Tcp";
}

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_EXPECTATIONS_H_
