// allfold perf: a timed and checked sweep of all-reduce.
#include <cinttypes>
#include <cstdio>
#include <vector>

#include "cli/commands.h"
#include "cli/launch.h"
#include "cli/meter.h"
#include "cli/perf_output.h"

namespace allfold::cli {
namespace {

PerfRow MakeRow(const Case& call, const Measurement& result, int ranks, bool checked) {
  const double bandwidth = static_cast<double>(call.bytes()) / result.seconds / 1e9;
  return {
      .call = call,
      .route = result.route,
      .microseconds = result.seconds * 1e6,
      .algorithm_bandwidth = bandwidth,
      // What each rank must send at the least, which compares with a link's speed.
      .bus_bandwidth = bandwidth * 2 * (ranks - 1) / ranks,
      .wrong = checked ? std::optional(result.wrong) : std::nullopt,
  };
}

int Sweep(Rank& rank, const PerfOptions& options) {
  Meter meter(rank, options.method, options.sizes.max_bytes);
  const bool prints_table = rank.prints() && !options.json;
  if (prints_table) PrintHeader(rank, options.method);
  std::vector<PerfRow> rows;
  uint64_t wrong = 0;
  for (const allfold_dtype dtype : options.dtypes) {
    for (const allfold_op op : options.ops) {
      for (const uint64_t count : Counts(options.sizes, dtype)) {
        const Case call{rank.comm(), dtype, op, count};
        const Measurement result = meter.Measure(call);
        wrong += result.wrong;
        rows.push_back(MakeRow(call, result, rank.world_size(), options.method.checks > 0));
        if (prints_table) PrintRow(rows.back());
      }
    }
  }
  if (rank.prints() && options.json) PrintJson(rank, options.method, rows);
  if (wrong == 0) return 0;
  if (rank.prints()) std::fprintf(stderr, "allfold: %" PRIu64 " elements were wrong\n", wrong);
  return 1;
}

}  // namespace

int Execute(const PerfOptions& options) {
  return RunOnRanks(options.ranks, options.json ? stderr : stdout,
                    [&](Rank& rank) { return Sweep(rank, options); });
}

}  // namespace allfold::cli
