// The summary that a benchmark program prints when it ends.
#ifndef ALLFOLD_BENCH_TABLE_H_
#define ALLFOLD_BENCH_TABLE_H_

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

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_TABLE_H_
