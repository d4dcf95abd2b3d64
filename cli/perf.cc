// allfold perf: a timed and checked sweep of all-reduce, as nccl-tests' table or as JSON.
#include <cinttypes>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "cli/launch.h"
#include "cli/meter.h"
#include "cli/names.h"

namespace allfold::cli {
namespace {

struct PerfRow {
  Case call;
  allfold_route route;
  double microseconds;
  double algorithm_bandwidth;     // GB/s
  double bus_bandwidth;           // GB/s
  std::optional<uint64_t> wrong;  // Empty if unchecked.
};

void PrintHeader(const Rank& rank, const Method& method) {
  const std::string calls = method.graph_calls == 0
                                ? "eager calls"
                                : std::to_string(method.graph_calls) + " calls in a graph";
  std::printf("# allfold %s: all-reduce, %s, %s\n", LibraryVersion().c_str(),
              rank.Describe().c_str(), calls.c_str());
  std::printf("#%11s %12s %11s %6s %10s %8s %8s %7s  %s\n", "size", "count", "type", "redop",
              "time", "algbw", "busbw", "#wrong", "algorithm");
  std::printf("#%11s %12s %11s %6s %10s %8s %8s\n", "(B)", "(elements)", "", "", "(us)", "(GB/s)",
              "(GB/s)");
}

void PrintRow(const PerfRow& row) {
  std::printf("%12" PRIu64 " %12" PRIu64 " %11s %6s %10.2f %8.2f %8.2f %7s  %s\n", row.call.bytes(),
              row.call.count, TypeName(row.call.dtype), OpName(row.call.op), row.microseconds,
              row.algorithm_bandwidth, row.bus_bandwidth,
              row.wrong ? std::to_string(*row.wrong).c_str() : "N/A", RouteName(row.route).c_str());
}

void PrintJson(const Rank& rank, const Method& method, const std::vector<PerfRow>& rows) {
  using Json = nlohmann::ordered_json;
  Json results = Json::array();
  for (const PerfRow& row : rows) {
    results.push_back({
        {"size", row.call.bytes()},
        {"count", row.call.count},
        {"type", TypeName(row.call.dtype)},
        {"redop", OpName(row.call.op)},
        {"time_us", row.microseconds},
        {"algbw", row.algorithm_bandwidth},
        {"busbw", row.bus_bandwidth},
        {"wrong", row.wrong ? Json(*row.wrong) : Json()},
        {"backend", allfold_backend_get_name(row.route.backend)},
        {"algorithm", allfold_algorithm_get_name(row.route.algorithm)},
    });
  }
  const Json document = {
      {"version", LibraryVersion()},       {"device", rank.on_gpu() ? "cuda" : "cpu"},
      {"ranks", rank.world_size()},        {"threads", rank.is_thread()},
      {"graph_calls", method.graph_calls}, {"results", results},
  };
  std::puts(document.dump(2).c_str());
}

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
      if (!Reduces(op, dtype)) continue;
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
