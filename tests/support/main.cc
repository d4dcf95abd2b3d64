// Runs scenarios as GoogleTest tests. Arguments other than GoogleTest's flags are globs that pick
// the tests to offer; one that starts with "!" leaves tests out.
#include <fnmatch.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "tests/support/board.h"
#include "tests/support/scenario.h"
#include "tests/support/team.h"

namespace allfold::multirank {
namespace {

class ScenarioTest : public testing::Test {
 public:
  ScenarioTest(const Layout& layout, int scenario) : layout_(layout), scenario_(scenario) {}

  static void TearDownTestSuite() {
    if (!team) return;
    const Verdict verdict = team->Dismiss();
    team.reset();
    EXPECT_NE(verdict.kind, Verdict::kFailed) << "at the workers' exit: " << verdict.reason;
  }

  void TestBody() override {
    // One fault can make every test wait for its timeout.
    if (seconds_lost > 4 * layout_.Timeout()) FAIL() << "not run, after too many failures";
    if (unavailable.contains(layout_.route)) GTEST_SKIP() << unavailable[layout_.route];
    if (!team) team = std::make_unique<Team>(layout_);
    const Plan& plan = Scenarios()[scenario_].plan;
    const int rounds = layout_.on_gpu() ? plan.gpu_rounds : plan.cpu_rounds;
    // tests/multirank/soak.py sets this, and reads the lines that it brings.
    const bool keep_going = NumberFromEnvironment("MULTIRANK_KEEP_GOING", 0) != 0;
    for (int round = plan.first_round; round < plan.first_round + rounds; ++round) {
      const double start = Now();
      const Verdict verdict = team->Run(scenario_, round);
      if (verdict.kind == Verdict::kSkipped) {
        if (layout_.on_gpu()) unavailable[layout_.route] = verdict.reason;
        GTEST_SKIP() << verdict.reason;
      }
      const bool failed = verdict.kind == Verdict::kFailed;
      if (keep_going) {
        std::printf("round %d %s after %.3f s\n%send of round\n", round,
                    failed ? "FAILED" : "passed", Now() - start, verdict.reason.c_str());
      }
      if (!failed) continue;
      seconds_lost += Now() - start;
      ADD_FAILURE() << verdict.reason << "in round " << round;
      if (!keep_going) return;
    }
  }

 private:
  static inline std::unique_ptr<Team> team;  // Of the current layout, which is a test suite.
  static inline std::map<Route, std::string> unavailable;
  static inline double seconds_lost = 0;

  Layout layout_;
  int scenario_;
};

bool IsPicked(const std::string& name, const std::vector<std::string>& globs) {
  bool picked = globs.empty();
  for (const std::string& glob : globs) {
    const bool excludes = glob.starts_with('!');
    if (fnmatch(glob.c_str() + (excludes ? 1 : 0), name.c_str(), 0) == 0) picked = !excludes;
  }
  return picked;
}

void RegisterScenarios(const std::vector<std::string>& globs) {
  std::vector<std::pair<Layout, int>> tests;
  for (size_t index = 0; index < Scenarios().size(); ++index) {
    for (const Layout& layout : Scenarios()[index].Layouts()) tests.emplace_back(layout, index);
  }
  // The simplest layouts come first, as their failures are the easiest to read.
  std::ranges::sort(tests, {}, [](const auto& test) {
    return std::tie(test.first.route, test.first.processes, test.first.ranks, test.first.networked,
                    test.first.spread, test.second);
  });
  for (const auto& test : tests) {
    const std::string suite = test.first.Name();
    const char* name = Scenarios()[test.second].name;
    if (!IsPicked(suite + "." + name, globs)) continue;
    testing::RegisterTest(suite.c_str(), name, nullptr, nullptr, __FILE__, __LINE__,
                          [test] { return new ScenarioTest(test.first, test.second); });
  }
}

}  // namespace
}  // namespace allfold::multirank

int main(int argc, char** argv) {
  namespace multirank = allfold::multirank;
  if (argc > 1 && std::strcmp(argv[1], multirank::kWorkerFlag) == 0) {
    return multirank::RunWorker(argv + 2);
  }
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  testing::InitGoogleTest(&argc, argv);
  multirank::RegisterScenarios({argv + 1, argv + argc});
  return RUN_ALL_TESTS();
}
