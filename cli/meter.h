// Times and checks all-reduce calls, for perf and tune.
#ifndef ALLFOLD_CLI_METER_H_
#define ALLFOLD_CLI_METER_H_

#include <allfold.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cli/options.h"
#include "cli/pattern.h"
#include "cli/rank.h"

namespace allfold::cli {

struct Case {
  allfold_comm* comm;  // The rank's own, or a group of all its ranks.
  allfold_dtype dtype;
  allfold_op op;
  uint64_t count;

  uint64_t bytes() const { return count * allfold_dtype_get_size(dtype); }
};

struct Measurement {
  allfold_route route;
  double seconds;  // For one call: the median, over the timings, of the slowest rank's time.
  uint64_t wrong;  // Elements, over all ranks and checks.
};

// The distinct element counts of the range's sizes.
std::vector<uint64_t> Counts(const SizeRange& sizes, allfold_dtype dtype);

// Every rank makes one, and makes the same calls on it.
class Meter {
 public:
  Meter(Rank& rank, const Method& method, uint64_t max_bytes);

  Measurement Measure(const Case& next);

 private:
  Measurement TimeAndCheck();
  void Call(const Buffer& input);
  void Capture();
  void ReleaseGraph();
  void RunSteps(int steps);
  double TimeSteps(int steps);
  double TimeOneCall();
  Pattern NextPattern();
  void Fill(const Buffer& buffer, const std::vector<uint8_t>& block);
  uint64_t CountWrongOutputs(const Pattern& pattern);
  uint64_t CheckOnce();

  Rank& rank_;
  Method method_;
  Buffer input_;
  Buffer output_;
  Graph graph_;  // Null for eager calls.
  Case case_{};
  allfold_route route_{};
  uint64_t seed_ = 0;
};

}  // namespace allfold::cli

#endif  // ALLFOLD_CLI_METER_H_
