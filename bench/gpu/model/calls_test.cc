#include "bench/gpu/model/calls.h"

#include <gtest/gtest.h>

namespace allfold::bench {
namespace {

constexpr std::string_view kFirst = "_ZN7allfold5bench15decoder_kernels5EmbedE";
constexpr std::string_view kOwn = "_ZN7allfold5bench15decoder_kernels8MultiplyE";

void ExpectTimes(const CallTime& call, double before, double duration, double after) {
  EXPECT_NEAR(call.gap_before, before, 1e-9);
  EXPECT_NEAR(call.duration, duration, 1e-9);
  EXPECT_NEAR(call.gap_after, after, 1e-9);
}

TEST(Calls, AreWhatRunsBetweenTheKernelsOfAStep) {
  const std::vector<CallTime> calls = FindCalls({{"set-up", 0, 100},
                                                 {kFirst, 200, 300},
                                                 {kOwn, 400, 1000},
                                                 {"sum", 1700, 3900},
                                                 {kOwn, 4300, 6000},
                                                 {"early", 5900, 9000},
                                                 {"second", 7000, 8000},
                                                 {kOwn, 9500, 9900},
                                                 {"between steps", 10000, 10100},
                                                 {kFirst, 10200, 10300},
                                                 {"tail", 10400, 10500}});
  ASSERT_EQ(calls.size(), 2);
  ExpectTimes(calls[0], 0.7, 2.2, 0.4);
  ExpectTimes(calls[1], -0.1, 3.1, 0.5);
}

TEST(Calls, CountOnTheRankThatCameLastAndWithoutOutliers) {
  ExpectTimes(Typical({{1, 2, 0.5}, {1, 30, 1}, {0, 0.1, 0}, {1, 90, 1}},
                      {{1, 20, 1}, {2, 4, 1.5}, {1, 9, 1}, {1, 80, 1}}),
              1.5, 3, 1);
}

}  // namespace
}  // namespace allfold::bench
