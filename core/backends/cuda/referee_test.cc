#include "core/backends/cuda/referee.h"

#include <gtest/gtest.h>

#include <thread>

namespace allfold::cuda {
namespace {

using std::chrono::milliseconds;

constexpr auto kTimeout = milliseconds(400);

TEST(Referee, LetsOnlyTheBestInformedWaitGiveUpAndStepsDownAtItsEnd) {
  gpu::Status status{};
  {
    Referee referee(status, std::chrono::seconds(300));
    EXPECT_GE(referee.Tick(), milliseconds(1000));
    referee.AnswerIfAsked();
    EXPECT_EQ(status.deferred, 7U);
    status.overdue[0] = status.overdue[1] = 1;
    referee.AnswerIfAsked();
    EXPECT_EQ(status.deferred, 6U);
    // The peer came after all.
    while (referee.Tick() < milliseconds(1000)) std::this_thread::sleep_for(milliseconds(10));
    EXPECT_EQ(status.deferred, 7U);
  }
  EXPECT_EQ(status.deferred, 0U);
}

TEST(Referee, GivesBackTheTimeOfAStopButNotForEver) {
  gpu::Status status{};
  Referee referee(status, kTimeout);
  int stops = 0;
  for (; status.deferred == 7 && stops < 10; ++stops) {
    std::this_thread::sleep_for(stops == 0 ? 2 * kTimeout : kTimeout);  // To it, this is a stop.
    status.overdue[0] = 1;
    referee.AnswerIfAsked();
  }
  EXPECT_EQ(stops, 3);  // Each stop counts as half a timeout.
}

}  // namespace
}  // namespace allfold::cuda
