// What the control plane's tests share.
#ifndef ALLFOLD_CORE_BOOTSTRAP_EXPECTATIONS_H_
#define ALLFOLD_CORE_BOOTSTRAP_EXPECTATIONS_H_

#include <arpa/inet.h>
#include <dirent.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <functional>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "core/bootstrap/endpoint.h"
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

inline void LimitDescriptors(int spare) {
  const auto most = static_cast<rlim_t>(CountEntries("/proc/self/fd")) + spare;
  const rlimit limit{most, most};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
}

// Runs `body` in a child process, which does not outlive the test. Only the destructor reaps it, so
// its ID stays its own, and any thread may call any method at any time.
class Process {
 public:
  explicit Process(const std::function<void()>& body) : pid_(fork()) {
    if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "fork");
    if (pid_ > 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    EXPECT_NO_THROW(body());
    (void)fflush(stdout);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  void AwaitStop() const {
    siginfo_t info{};
    waitid(P_PID, pid_, &info, WSTOPPED | WEXITED | WNOWAIT);
  }

  void Signal(int number) const { kill(pid_, number); }

  bool Ended() const {
    siginfo_t info{};
    return waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid == pid_;
  }

  // Wakes the process if it is stopped, and says whether it then ends with no failure.
  bool Passes() const {
    Signal(SIGCONT);
    siginfo_t info{};
    return waitid(P_PID, pid_, &info, WEXITED | WNOWAIT) == 0 && info.si_code == CLD_EXITED &&
           info.si_status == 0;
  }

 private:
  const pid_t pid_;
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

using Ranks = std::vector<int>;

class RanksTest : public TransportTest {
 protected:
  static void Run(int size, const std::function<void(TestRank&)>& body,
                  std::chrono::nanoseconds timeout = kPatience) {
    RunTestRanks(size, body, {timeout, GetParam()});
  }

  // Runs one rank, on a thread or in a process that the test has made.
  void As(int rank, int size, const std::function<void(TestRank&)>& body,
          std::chrono::nanoseconds timeout = kPatience) const {
    TestRank self;
    self.rank = rank;
    self.channel = JoinTestRank(id_, rank, size, {&self.health, timeout, {}});
    body(self);
  }

  void As(const Ranks& ranks, int size, const std::function<void(TestRank&)>& body,
          std::chrono::nanoseconds timeout = kPatience) const {
    RunThreads(std::ssize(ranks), [&](int index) { As(ranks[index], size, body, timeout); });
  }

 private:
  const UniqueId id_ = GenerateUniqueId(GetParam());
};

inline Ranks Without(int absent, int size) {
  Ranks ranks;
  for (int rank = 0; rank < size; ++rank) {
    if (rank != absent) ranks.push_back(rank);
  }
  return ranks;
}

inline void Die(TestRank& self) {
  self.channel->Barrier("joined");
  (void)raise(SIGKILL);
}

inline void Freeze(TestRank& self) {
  self.channel->Barrier("joined");
  (void)raise(SIGSTOP);
}

inline Endpoint Ipv4(const char* host, uint16_t port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  inet_pton(AF_INET, host, &address.sin_addr);
  return Endpoint({reinterpret_cast<const char*>(&address), sizeof address}).WithPort(port);
}

// Where this process listens.
inline std::vector<Endpoint> Listeners() {
  std::vector<Endpoint> found;
  for (int fd = 0; fd < 1024; ++fd) {
    int listens = 0;
    socklen_t size = sizeof listens;
    if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || listens == 0) continue;
    sockaddr_storage address{};
    size = sizeof address;
    getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size);
    found.emplace_back(std::string_view(reinterpret_cast<const char*>(&address), size));
  }
  return found;
}

inline auto Transports() { return testing::Values("", "127.0.0.1"); }

inline std::string TransportName(const testing::TestParamInfo<const char*>& info) {
  return *info.param == '\0' ? "Unix" : "Tcp";
}

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_EXPECTATIONS_H_
