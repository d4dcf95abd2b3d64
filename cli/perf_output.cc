#include "cli/perf_output.h"

#include <cinttypes>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <string>

#include "cli/api.h"
#include "cli/names.h"

namespace allfold::cli {

void PrintHeader(const Rank& rank, const Method& method) {
  const std::string calls = method.graph_calls == 0
                                ? "eager calls"
                                : std::to_string(method.graph_calls) + " calls in a graph";
  std::printf("# allfold %s: all-reduce, %s, %s\n", LibraryVersion().c_str(),
              rank.Describe().c_str(), calls.c_str());
  std::printf("#%11s %12s %9s %6s %10s %8s %8s %7s  %s\n", "size", "count", "type", "redop", "time",
              "algbw", "busbw", "#wrong", "algorithm");
  std::printf("#%11s %12s %9s %6s %10s %8s %8s\n", "(B)", "(elements)", "", "", "(us)", "(GB/s)",
              "(GB/s)");
}

void PrintRow(const PerfRow& row) {
  std::printf("%12" PRIu64 " %12" PRIu64 " %9s %6s %10.2f %8.2f %8.2f %7s  %s\n", row.call.bytes(),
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

}  // namespace allfold::cli
