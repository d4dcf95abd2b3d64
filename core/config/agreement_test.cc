#include "core/config/agreement.h"

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "core/bootstrap/test_ranks.h"

namespace allfold {
namespace {

using bootstrap::RunTestRanks;
using bootstrap::TestRank;
using enum ErrorCode;

void ExpectError(ErrorCode code, int rank, const std::string& text,
                 const std::function<void()>& action) {
  try {
    action();
    ADD_FAILURE() << "no error, but wanted: " << text;
  } catch (const Error& error) {
    EXPECT_TRUE(error.code() == code && error.rank() == rank &&
                std::string(error.what()).find(text) != std::string::npos)
        << "rank " << error.rank() << ": " << error.what();
  }
}

struct Case {
  std::vector<int> views;  // By rank.
  int at_fault;
};

TEST(AgreementTest, NamesTheRankThatDiffersFromAMajorityOrNone) {
  const std::vector<Case> cases = {
      {{1, 0, 0}, 0},       {{0, 1, 0}, 1}, {{0, 0, 0, 1}, 3},    {{0, 0, 1, 1}, kNoRank},
      {{0, 1, 2}, kNoRank}, {{1, 0}, 1},    {{2, 1, 0, 0, 0}, 0}, {{0, 0, 1, 2}, kNoRank}};
  for (const Case& test : cases) {
    RunTestRanks(static_cast<int>(test.views.size()), [&](TestRank& self) {
      const int32_t view = test.views[self.rank];
      ExpectError(kMismatch, test.at_fault, "same list",
                  [&] { AgreeOnMembers(*self.channel, &view, 1); });
      Settings settings;
      settings.max_blocks = view + 1;
      ExpectError(kMismatch, test.at_fault, "has max_blocks=", [&] {
        AgreeOnSettings(*self.channel, settings, {}, "extra");
      });
      self.channel->Barrier("still in step");
    });
  }
}

TEST(AgreementTest, JudgesEachOptionByItself) {
  RunTestRanks(3, [](TestRank& self) {
    Settings settings;
    settings.deterministic = self.rank == 0;
    settings.quorum = self.rank == 1;
    ExpectError(kMismatch, 0, "rank 0 has deterministic=true while rank 1 has deterministic=false",
                [&] { AgreeOnSettings(*self.channel, settings, {}, ""); });
  });
}

TEST(AgreementTest, AProblemInAGroupIsPlainTextAndGivesTheFirstNumber) {
  RunTestRanks(3, [](TestRank& self) {
    Health health;
    const auto group = self.channel->Split({1, 2}, {&health, bootstrap::kPatience, {}});
    if (!group) return;
    std::optional<Error> problem;
    if (self.rank == 2) problem.emplace(kSystem, "two\nlines");
    ExpectError(kSystem, 1,
                "rank 1: two\\x0alines (rank 1 here is rank 2 of the first communicator)",
                [&] { GatherOrThrow(*group, "notes", problem, ""); });
  });
}

}  // namespace
}  // namespace allfold
