// The tables of times that a suite prints.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <tuple>
#include <utility>

#include "bench/suite.h"
#include "cli/names.h"

namespace allfold::bench {
namespace {

constexpr int kMaxErrors = 8;

struct Column {
  std::string title;
  std::map<std::string, const Result*> results;
  double best_peer = INFINITY;
};

struct Table {
  std::vector<std::string> contenders;
  std::map<std::pair<size_t, size_t>, Column> columns;  // By width and rows.
};

bool IsPeer(const std::string& contender) {
  return !contender.starts_with("allfold") && contender != "empty" && contender != "copy";
}

std::string Figure(double value) {
  const int decimals = static_cast<int>(value < 100) + static_cast<int>(value < 10);
  std::string text(32, '\0');
  text.resize(std::snprintf(text.data(), text.size(), "%.*f", decimals, value));
  return text;
}

void PrintRow(const Table& table, const std::string& contender, int name_width, int cell_width) {
  std::printf("%-*s", name_width, contender.c_str());
  double log_sum = 0;
  double worst = INFINITY;
  int compared = 0;
  for (const auto& [key, column] : table.columns) {
    const auto found = column.results.find(contender);
    std::string cell;
    if (found != column.results.end()) {
      const Result& result = *found->second;
      cell = result.error.empty() ? "-" : "FAIL";
      if (result.microseconds > 0) cell = Figure(result.microseconds);
      if (result.microseconds > 0 && std::isfinite(column.best_peer)) {
        log_sum += std::log(column.best_peer / result.microseconds);
        worst = std::min(worst, column.best_peer / result.microseconds);
        ++compared;
      }
    }
    std::printf(" %*s", cell_width, cell.c_str());
  }
  if (compared > 0 && contender.starts_with("allfold")) {
    std::printf("  mean %.2f worst %.2f", std::exp(log_sum / compared), worst);
  }
  std::printf("\n");
}

void Print(const Table& table) {
  int name_width = 0;
  int cell_width = 4;
  for (const std::string& name : table.contenders) {
    name_width = std::max(name_width, static_cast<int>(name.size()));
  }
  for (const auto& [key, column] : table.columns) {
    cell_width = std::max(cell_width, static_cast<int>(column.title.size()));
  }
  std::printf("%*s", name_width, "");
  for (const auto& [key, column] : table.columns) {
    std::printf(" %*s", cell_width, column.title.c_str());
  }
  std::printf("\n");
  for (const std::string& name : table.contenders) PrintRow(table, name, name_width, cell_width);
}

void PrintDetails(const Record& record) {
  std::printf("%-20s %-10s %-8s %d ranks: %.3f", record.contender.c_str(),
              Name(record.what.operation).c_str(), Name(record.what.dtype).c_str(),
              record.what.ranks, record.result.microseconds);
  for (const auto& [name, value] : record.result.details) {
    std::printf("  %s %.3f", name.c_str(), value);
  }
  std::printf("\n");
}

// These modes have one size, and several figures for it.
bool IsDetailed(Mode mode) { return mode == Mode::kHostTime || mode == Mode::kModel; }

}  // namespace

void PrintTables(const std::vector<Record>& records) {
  std::map<std::tuple<Operation, Mode, allfold_dtype, int>, Table> tables;
  for (const auto& [what, contender, result] : records) {
    if (IsDetailed(what.mode)) continue;
    Table& table = tables[{what.operation, what.mode, what.dtype, what.ranks}];
    if (std::ranges::count(table.contenders, contender) == 0) table.contenders.push_back(contender);
    Column& column = table.columns[{what.width(), what.rows}];
    column.title = what.operation == Operation::kAllReduce
                       ? cli::FormatSize(what.bytes)
                       : std::to_string(what.rows) + "x" + cli::FormatSize(what.width());
    column.results[contender] = &result;
    if (IsPeer(contender) && result.microseconds > 0) {
      column.best_peer = std::min(column.best_peer, result.microseconds);
    }
  }
  std::printf("Microseconds a call. '-' is left out. Ratios are the best peer's time over ours.\n");
  for (const auto& [key, table] : tables) {
    const auto& [operation, mode, dtype, ranks] = key;
    std::printf("== %s, %s, %s, %d ranks\n", Name(operation).c_str(), Name(mode).c_str(),
                Name(dtype).c_str(), ranks);
    Print(table);
  }
  const char* separator = "== in detail\n";
  for (const Record& record : records) {
    if (!IsDetailed(record.what.mode) || record.result.microseconds == 0) continue;
    std::fputs(std::exchange(separator, ""), stdout);
    PrintDetails(record);
  }
  int errors = 0;
  for (const auto& [what, contender, result] : records) {
    if (result.error.empty() || ++errors > kMaxErrors) continue;
    std::printf("FAIL %s, %s, %s, %s, %d ranks, %s: %s\n", contender.c_str(),
                Name(what.operation).c_str(), Name(what.mode).c_str(), Name(what.dtype).c_str(),
                what.ranks, cli::FormatSize(what.bytes).c_str(), result.error.c_str());
  }
  if (errors > kMaxErrors) std::printf("and %d more failures\n", errors - kMaxErrors);
}

}  // namespace allfold::bench
