// Runs a test on several ranks, each a thread with a channel that has joined the others.
#ifndef ALLFOLD_CORE_BOOTSTRAP_TEST_RANKS_H_
#define ALLFOLD_CORE_BOOTSTRAP_TEST_RANKS_H_

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "core/base/health.h"
#include "core/bootstrap/channel.h"
#include "core/bootstrap/join.h"

namespace allfold::bootstrap {

// Longer than a loaded machine delays a thread.
inline constexpr std::chrono::seconds kPatience(60);

struct TestRank {
  int rank = 0;
  int size = 0;
  Health health;
  std::unique_ptr<Channel> channel;  // Reset it to leave early.
};

struct TestRankOptions {
  std::chrono::nanoseconds timeout = kPatience;
  std::string address{};  // "127.0.0.1" for TCP.
};

// Calls `body` on `size` threads. A rank leaves when its body returns; if that throws, the rank
// fails the others first. Once all have ended, the first exception is thrown again here.
void RunTestRanks(int size, const std::function<void(TestRank&)>& body,
                  const TestRankOptions& options = {});

// JoinById, except that a short timeout applies only once the ranks have joined.
std::unique_ptr<Channel> JoinTestRank(const UniqueId& id, int rank, int size,
                                      const ChannelOptions& options);

// As RunTestRanks, for threads that have not joined anything.
void RunThreads(int count, const std::function<void(int)>& body);

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_TEST_RANKS_H_
