// perf's results, as nccl-tests' table or as JSON.
#ifndef ALLFOLD_CLI_PERF_OUTPUT_H_
#define ALLFOLD_CLI_PERF_OUTPUT_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "cli/meter.h"
#include "cli/options.h"
#include "cli/rank.h"

namespace allfold::cli {

struct PerfRow {
  Case call;
  allfold_route route;
  double microseconds;
  double algorithm_bandwidth;     // GB/s
  double bus_bandwidth;           // GB/s
  std::optional<uint64_t> wrong;  // Empty if unchecked.
};

void PrintHeader(const Rank& rank, const Method& method);
void PrintRow(const PerfRow& row);
void PrintJson(const Rank& rank, const Method& method, const std::vector<PerfRow>& rows);

}  // namespace allfold::cli

#endif  // ALLFOLD_CLI_PERF_OUTPUT_H_
