// For bench_test.py: a suite with one case of each outcome, the last of which never returns.
#include <unistd.h>

#include <stdexcept>

#include "bench/suite.h"

int main(int /*argc*/, char** argv) {
  using allfold::bench::Result;
  allfold::bench::Suite suite(argv[1], /*silent=*/false);
  allfold::bench::Case what;
  what.bytes = 8192;
  suite.Add(what, "allfold", [] { return Result{2.5, 4, "one_shot", "", "", {}}; });
  suite.Add(what, "slow",
            [] { return Result{5, 0, "", "", "", {{"one_shot", 1}, {"two_shot", 6}}}; });
  suite.Add(what, "absent", [] { return Result{0, 0, "", "no room", "", {}}; });
  suite.Add(what, "broken", []() -> Result { throw std::runtime_error("it broke"); });
  suite.Add(what, "stuck", [&]() -> Result {
    suite.Allow(std::chrono::seconds(0));
    while (true) pause();
  });
  return suite.Run();
}
