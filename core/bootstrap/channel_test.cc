#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <latch>
#include <random>

#include "core/bootstrap/expectations.h"
#include "core/bootstrap/share.h"

namespace allfold::bootstrap {
namespace {

using enum ErrorCode;

class ChannelTest : public RanksTest {};
INSTANTIATE_TEST_SUITE_P(, ChannelTest, Transports(), TransportName);

// These take their time, so one transport must do.
class SlowChannelTest : public ChannelTest {};
INSTANTIATE_TEST_SUITE_P(, SlowChannelTest, testing::Values("127.0.0.1"), TransportName);

std::string Payload(int seed, size_t size) {
  std::mt19937 random(seed);
  std::string bytes(1021, '\0');  // A prime period, which no buffer's size is a multiple of.
  for (char& byte : bytes) byte = static_cast<char>(random());
  while (bytes.size() < size) bytes += bytes;
  return bytes.substr(0, size);
}

TEST_P(ChannelTest, GathersEverySizeAndRankZeroMayLeaveAtOnce) {
  for (const int size : {1, 2, 7}) {
    Run(size, [&](TestRank& self) {
      const std::string too_long(kMaxContribution + 1, 'x');
      ExpectError(kInvalidArgument, kNoRank, "limit",
                  [&] { self.channel->AllGather("", too_long); });
      for (const size_t bytes : {size_t{0}, size_t{5}, kMaxContribution}) {
        const auto all = self.channel->AllGather("data", Payload(self.rank, bytes));
        if (self.rank == 0 && bytes == kMaxContribution) self.channel.reset();
        ASSERT_EQ(std::ssize(all), size);
        for (int rank = 0; rank < size; ++rank) EXPECT_TRUE(all[rank] == Payload(rank, bytes));
      }
      self.channel.reset();
      self.health.Check();
    });
  }
}

TEST_P(ChannelTest, ContributorsRunAheadAndMayLeave) {
  std::latch ahead(1);
  Run(3, [&](TestRank& self) {
    if (self.rank != 2) ahead.wait();
    for (int step = 0; step < 20; ++step) {
      const std::string text = std::to_string(step);
      if (self.rank == 2 || (self.rank == 0 && step % 3 == 0)) {
        self.channel->Contribute("step", text);
      } else {
        EXPECT_EQ(self.channel->AllGather("step", text), std::vector(3, text));
      }
    }
    if (self.rank != 2) return;
    self.channel.reset();
    ahead.count_down();
  });
}

TEST_P(ChannelTest, DifferentTopicsAreAMismatch) {
  Run(2, [](TestRank& self) {
    ExpectError(kMismatch, 1, "\"restart\"",
                [&] { self.channel->Barrier(self.rank == 0 ? "restart" : "shutdown"); });
  });
}

TEST_P(ChannelTest, TheRankWhoseTopicDiffersFromTheMajorityIsNamed) {
  for (const int odd : {0, 1, 3}) {
    for (const bool first : {true, false}) {
      Run(4, [&](TestRank& self) {
        if ((self.rank == odd) != first) std::this_thread::sleep_for(kShort / 10);
        ExpectError(kMismatch, odd, "rank " + std::to_string(odd) + " is at \"odd\\x1b\"",
                    [&] { self.channel->Barrier(self.rank == odd ? "odd\x1b" : "usual"); });
      });
    }
  }
}

TEST_P(SlowChannelTest, WithoutAMajorityOfTopicsNobodyIsNamed) {
  for (const int callers : {4, 2}) {
    Run(4, [&](TestRank& self) {
      ExpectError(kMismatch, kNoRank, "same calls", [&] {
        if (self.rank >= callers) AwaitFailure(self.health);
        self.channel->Barrier(self.rank % 2 == 0 ? "even" : "odd");
      });
    });
  }
}

TEST_P(ChannelTest, ATimeoutNamesTheMissingRankAndNotABusyRankZero) {
  Run(
      3,
      [](TestRank& self) {
        ExpectError(kTimeout, 2, "did not arrive", [&] {
          if (self.rank == 0) self.channel->Contribute("step", "");
          if (self.rank != 1) AwaitFailure(self.health);
          self.channel->Barrier("step");
        });
      },
      kShort);
}

TEST_P(SlowChannelTest, TimeInWhichAWaiterWasStoppedDoesNotCount) {
  constexpr std::chrono::seconds kLimit(1);
  for (const int waiter : {0, 1}) {
    Process process([&] {
      As(
          waiter, 2,
          [](TestRank& self) {
            self.channel->SetProgress([] { return 1; });
            self.channel->Barrier("resumed");
          },
          kLimit);
    });
    As(
        1 - waiter, 2,
        [&](TestRank& self) {
          Eventually([&] { return self.channel->Survey(kPatience)[waiter] == 1; });
          process.Signal(SIGSTOP);
          std::this_thread::sleep_for(kLimit + kShort);
          process.Signal(SIGCONT);
          std::this_thread::sleep_for(kShort / 6);
          self.channel->Barrier("resumed");
        },
        kLimit);
    EXPECT_TRUE(process.Passes());
  }
}

TEST_P(SlowChannelTest, ARankZeroThatWakesBlamesNoRankThatHadArrived) {
  Process sleeper([&] {
    As(
        0, 3,
        [](TestRank& self) {
          self.channel->Contribute("step", "");
          (void)raise(SIGSTOP);
          ExpectError(kTimeout, kNoRank, "over", [&] { AwaitFailure(self.health); });
        },
        kShort);
  });
  const std::jthread alarm([&] {
    sleeper.AwaitStop();
    std::this_thread::sleep_for(2 * kShort);
    sleeper.Signal(SIGCONT);
  });
  std::latch passed(2);
  As(
      {1, 2}, 3,
      [&](TestRank& self) {
        sleeper.AwaitStop();
        EXPECT_NO_THROW(self.channel->Barrier("step"));
        passed.arrive_and_wait();
        self.health.Fail({kTimeout, "over"});
      },
      kShort);
  EXPECT_TRUE(sleeper.Passes());
}

TEST_P(ChannelTest, AnErrorInADescendantAlsoGivesTheFirstNumber) {
  Run(5, [](TestRank& self) {
    std::array<Health, 3> healths;
    const auto group = self.channel->Split({1, 2, 3, 4}, {&healths[0], kPatience, {}});
    if (!group) return;
    const auto inner = group->Split({1, 2, 3}, {&healths[1], kPatience, {}});
    if (!inner) return;
    if (self.rank == 2) {
      healths[1].Fail({kCuda, "no luck", 0});
      return;
    }
    const auto expect = [](const Health& health, int rank, const std::string& message) {
      ExpectError(kCuda, rank, message, [&] { AwaitFailure(health); });
      EXPECT_EQ(health.Explain(Error(kCuda, message, rank)).what(), message);
    };
    expect(healths[1], 0, "no luck (rank 0 here is rank 2 of the first communicator)");
    const Channel::Subset rest = inner->Regroup({&healths[2], kPatience, {}});
    if (self.rank == 3) healths[2].Fail({kCuda, "nor here", 1});
    expect(healths[2], 1, "nor here (rank 1 here is rank 4 of the first communicator)");
    EXPECT_EQ(healths[2].ForParent({kCuda, "", 1}).rank(), 2);
  });
}

TEST_P(ChannelTest, AGroupThatCannotBeFinishedHasItsParentsFailure) {
  for (const Ranks& members : {Ranks{0, 1}, Ranks{1, 2}}) {
    Run(3, [&](TestRank& self) {
      if (self.rank == 2) {
        self.channel->Barrier("starting a group");
        self.health.Fail({kCuda, "no luck", 2});
        return;
      }
      Health health;
      ExpectError(kCuda, 2, "no luck",
                  [&] { self.channel->Split(members, {&health, kPatience, {}}); });
      if (self.rank < members[0]) return;
      ExpectError(kCuda, members[1] == 2 ? 1 : kNoRank, "in the parent, no luck",
                  [&] { health.Check(); });
    });
  }
}

TEST_P(ChannelTest, AFailureOutlivesItsChannel) {
  for (const int culprit : {0, 2}) {
    Run(4, [&](TestRank& self) {
      if (self.rank == culprit) {
        self.health.Fail({kCuda, "out of luck", 3});
      } else {
        ExpectError(kCuda, 3, "out of luck", [&] { self.channel->Barrier("never"); });
      }
    });
  }
}

TEST_P(ChannelTest, NeedingARankThatLeftFailsAtOnce) {
  for (const int leaver : {0, 2}) {
    Run(3, [&](TestRank& self) {
      if (self.rank == leaver) return;
      ExpectError(kPeerLost, leaver, "left early", [&] { self.channel->Barrier("never"); });
    });
    std::latch checked(2);  // Either rank's second call fails both.
    Run(3, [&](TestRank& self) {
      self.channel->CountCall();
      if (self.rank == leaver) return;
      std::this_thread::sleep_for(kShort / 3);
      EXPECT_FALSE(self.health.failed());
      checked.arrive_and_wait();
      self.channel->CountCall();
      ExpectError(kPeerLost, leaver, "collective number 2", [&] { AwaitFailure(self.health); });
    });
  }
}

TEST_P(ChannelTest, AnInterruptAbortsEveryRank) {
  const UniqueId id = GenerateUniqueId(GetParam());
  RunThreads(2, [&](int rank) {
    Health health;
    bool interrupt = false;
    const auto channel = JoinById(id, rank, 2, {&health, kPatience, [&] { return interrupt; }});
    interrupt = true;
    ExpectError(kAborted, 1, "interrupted",
                [&] { rank == 1 ? channel->Barrier("never") : AwaitFailure(health); });
  });
}

TEST_P(ChannelTest, TicksOnItsOwnThreadUntilReplaced) {
  Run(1, [](TestRank& self) {
    std::atomic<int> ticks = 0;
    self.channel->SetTick([&] {
      sigset_t blocked;
      pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
      EXPECT_EQ(sigismember(&blocked, SIGINT), 1);
      ++ticks;
      return std::chrono::milliseconds(5);
    });
    EXPECT_TRUE(Eventually([&] { return ticks >= 3; }));
    self.channel->SetTick([]() -> std::chrono::milliseconds { throw Error(kCuda, "from a tick"); });
    const int last = ticks;
    ExpectError(kCuda, kNoRank, "from a tick", [&] { AwaitFailure(self.health); });
    EXPECT_EQ(ticks, last);
  });
}

TEST_P(ChannelTest, ASurveyNeedsNoCallFromThePeers) {
  Run(3, [](TestRank& self) {
    self.channel->SetProgress([rank = self.rank] { return UINT64_MAX - rank; });
    self.channel->Barrier("published");
    EXPECT_EQ(self.channel->Survey(kPatience),
              (std::vector<std::optional<uint64_t>>{UINT64_MAX, UINT64_MAX - 1, UINT64_MAX - 2}));
    self.channel->Barrier("surveyed");
  });
}

TEST_P(ChannelTest, AKilledRankIsNamedEvenIfItsChildLives) {
  for (const int victim : {0, 2}) {
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    const Descriptor reader(ends[0]);
    const Descriptor writer(ends[1]);
    const Process process([&] {
      close(writer.get());
      As(victim, 4, [&](TestRank& self) {
        char byte = 0;
        if (fork() == 0) _exit(static_cast<int>(read(reader.get(), &byte, 1)));
        Die(self);
      });
    });
    As(Without(victim, 4), 4, [&](TestRank& self) {
      self.channel->Barrier("joined");
      ExpectError(kPeerLost, victim, "was lost", [&] { AwaitFailure(self.health); });
    });
  }
}

TEST_P(ChannelTest, AForkedChildNeitherUsesNorEndsTheChannel) {
  Process process([&] {
    As(1, 2, [](TestRank& self) {
      EXPECT_TRUE(Process([&] {
                    ExpectError(kInvalidState, kNoRank, "forked",
                                [&] { self.channel->Barrier(""); });
                    self.channel.reset();
                  }).Passes());
      self.channel->Barrier("still here");
    });
  });
  As(0, 2, [](TestRank& self) { self.channel->Barrier("still here"); });
  EXPECT_TRUE(process.Passes());
}

TEST_P(ChannelTest, GroupsOverlapNestAndOutliveTheirParent) {
  Run(5, [](TestRank& self) {
    const std::array<Ranks, 3> lists = {Ranks{1, 3, 4}, Ranks{0, 1}, Ranks{2}};
    std::array<Health, 4> healths;
    std::array<std::unique_ptr<Channel>, 3> groups;
    ExpectError(kInvalidArgument, kNoRank, "sorted", [&] { self.channel->Split({1, 1}, {}); });
    for (int i = 0; i < 3; ++i)
      groups[i] = self.channel->Split(lists[i], {&healths[i], kPatience, {}});
    self.health.Fail({kAborted, "the parent fails"});
    self.channel.reset();
    for (int i = 0; i < 3; ++i) {
      ASSERT_EQ(groups[i] != nullptr, std::ranges::count(lists[i], self.rank) == 1);
      if (!groups[i]) continue;
      EXPECT_EQ(groups[i]->AllGatherValue("old ranks", self.rank), lists[i]);
    }
    if (!groups[0]) return;
    if (const auto inner = groups[0]->Split({1, 2}, {&healths[3], kPatience, {}})) {
      EXPECT_EQ(inner->AllGatherValue("old ranks", self.rank), (Ranks{3, 4}));
    }
  });
}

// Each rank but every third offers a file whose size is its number.
void ShareAndCheck(TestRank& self) {
  const Descriptor own(self.rank % 3 == 2 ? -1 : memfd_create("share", MFD_CLOEXEC));
  ASSERT_TRUE(!own.valid() || ftruncate(own.get(), self.rank) == 0);
  const std::vector<Descriptor> shared = ShareDescriptors(*self.channel, own.get());
  ASSERT_EQ(std::ssize(shared), self.channel->size());
  for (int rank = 0; rank < self.channel->size(); ++rank) {
    ASSERT_EQ(shared[rank].valid(), rank != self.rank && rank % 3 != 2);
    if (!shared[rank].valid()) continue;
    EXPECT_EQ(lseek(shared[rank].get(), 0, SEEK_END), rank);
    EXPECT_EQ(fcntl(shared[rank].get(), F_GETFD), FD_CLOEXEC);
  }
}

TEST_P(ChannelTest, SharesDescriptorsWithThreadsAndProcesses) {
  constexpr int kSize = 20;  // Takes two batches.
  Process process([&] { As(1, kSize, ShareAndCheck); });
  As(Without(1, kSize), kSize, ShareAndCheck);
  EXPECT_TRUE(process.Passes());
}

TEST_P(ChannelTest, OneRanksFailureToShareIsEveryones) {
  Run(3, [](TestRank& self) {
    ExpectError(kSystem, 1, "Bad file descriptor",
                [&] { ShareDescriptors(*self.channel, self.rank == 1 ? INT32_MAX : -1); });
    self.channel->Barrier("still in step");
  });
}

}  // namespace
}  // namespace allfold::bootstrap
