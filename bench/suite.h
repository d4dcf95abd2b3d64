// Runs cases under Google Benchmark, and keeps the results even if a contender hangs.
#ifndef ALLFOLD_BENCH_SUITE_H_
#define ALLFOLD_BENCH_SUITE_H_

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bench/case.h"

namespace allfold::bench {

struct Record {
  Case what;
  std::string contender;
  Result result;
};

// A table for each operation, mode, type and rank count, with a row for each contender and a
// column for each size, and then the first few errors.
void PrintTables(const std::vector<Record>& records);

class Suite {
 public:
  // `json_path` may be empty. A `silent` suite, as on ranks other than 0, reports nothing.
  Suite(const std::string& json_path, bool silent);
  ~Suite();

  // Describes the run in the JSON file. Call it before Run.
  static void Describe(const std::string& key, const std::string& value);

  // Cases run in the order they were added. An exception from `measure` is that case's error.
  void Add(const Case& what, const std::string& contender, std::function<Result()> measure);

  bool empty() const;

  // Gives the running case `time` from now. When it passes, the results so far are written and the
  // process exits, since nothing else ends a peer's deadlocked kernel.
  void Allow(std::chrono::seconds time);

  // Returns the exit status: 0 unless a case failed.
  int Run();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_SUITE_H_
