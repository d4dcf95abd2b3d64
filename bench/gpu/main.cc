// The GPU benchmark: allfold and its peers, with ranks as threads except in the model.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <optional>
#include <stdexcept>

#include "bench/flags.h"
#include "bench/gpu/contender.h"
#include "bench/gpu/model/model.h"
#include "bench/gpu/trace.h"
#include "bench/suite.h"

namespace allfold::bench {
namespace {

constexpr size_t kHostTimeBytes = 8192;
constexpr size_t kMaxHostMemoryBytes = size_t{16} << 20;  // The link is saturated long before.
constexpr std::chrono::seconds kSetUpLimit(30);
constexpr std::chrono::seconds kCaseLimit(8);

std::vector<Case> Cases(const Flags& flags, int ranks, allfold_dtype dtype, Mode mode) {
  const auto wants = [&](Operation one) { return std::ranges::count(flags.operations, one) > 0; };
  std::vector<Case> cases;
  if (wants(Operation::kAllReduce)) {
    for (const size_t bytes : mode == Mode::kHostTime ? std::vector{kHostTimeBytes} : flags.sizes) {
      if (mode == Mode::kHostMemory && bytes > kMaxHostMemoryBytes) continue;
      cases.push_back({Operation::kAllReduce, mode, dtype, ranks, 1, bytes});
    }
  }
  if (wants(Operation::kRmsNorm) && (mode == Mode::kGraph || mode == Mode::kAfterKernel)) {
    for (const size_t width : flags.widths) {
      for (const size_t rows : flags.rows) {
        const size_t bytes = rows * width * allfold_dtype_get_size(dtype);
        cases.push_back({Operation::kRmsNorm, mode, dtype, ranks, rows, bytes});
      }
    }
  }
  return cases;
}

std::vector<Case> Cases(const Flags& flags) {
  std::vector<Case> all;
  for (const int ranks : flags.ranks) {
    for (const allfold_dtype dtype : flags.dtypes) {
      for (const Mode mode : flags.modes) {
        const std::vector<Case> cases = Cases(flags, ranks, dtype, mode);
        all.insert(all.end(), cases.begin(), cases.end());
      }
    }
  }
  return all;
}

// Peers come last, because their waits are unbounded and a deadlock ends the run.
std::vector<Entry> Entries(const Flags& flags, bool shares_gpu) {
  std::vector<Entry> entries = FloorEntries();
  std::ranges::move(AllfoldEntries(), std::back_inserter(entries));
  const auto ours = static_cast<std::ptrdiff_t>(entries.size());
  std::ranges::move(EngineEntries(), std::back_inserter(entries));
  if (!flags.nccl.empty()) {
    std::ranges::move(NcclEntries(flags.nccl, shares_gpu), std::back_inserter(entries));
  }
  std::vector<std::string> names;
  for (const Entry& entry : entries) {
    if (std::ranges::count(names, entry.name) == 0) names.push_back(entry.name);
  }
  flags.RequireKnown(names);

  std::vector<Entry> chosen;
  const auto selected = [&](const Entry& entry) { return flags.Selects(entry.name); };
  std::copy_if(entries.begin(), entries.begin() + ours, std::back_inserter(chosen), selected);
  for (const Tuning& tuning : flags.tunings) {
    std::ranges::move(AllfoldEntries(tuning), std::back_inserter(chosen));
  }
  std::copy_if(entries.begin() + ours, entries.end(), std::back_inserter(chosen), selected);
  return chosen;
}

// Keeps a team for each rank count, and the one contender whose cases are running.
class Stage {
 public:
  Stage(Suite& suite, size_t max_bytes, int repeats)
      : suite_(suite), max_bytes_(max_bytes), repeats_(repeats) {}

  Result Run(const Entry& entry, const Case& what) {
    if (&entry != entry_ || what.ranks != ranks_) SetUp(entry, what.ranks);
    if (!usable_) {
      Result result;
      result.left_out = "an earlier case failed";
      return result;
    }
    suite_.Allow(kCaseLimit + std::chrono::seconds(repeats_ / 10));
    usable_ = false;
    const Result result = Measure(teams_.at(ranks_), *contender_, what, repeats_, entry.reduces);
    usable_ = true;
    return result;
  }

 private:
  void SetUp(const Entry& entry, int ranks) {
    suite_.Allow(kSetUpLimit);
    entry_ = &entry;
    ranks_ = ranks;
    usable_ = false;
    for (const auto& [size, team] : teams_) team.Drain();
    contender_.reset();
    Team& team = teams_.try_emplace(ranks, ranks, max_bytes_).first->second;
    contender_ = entry.make(team);
    WarmUp(team);
    usable_ = true;
  }

  Suite& suite_;
  size_t max_bytes_;
  int repeats_;
  std::map<int, Team> teams_;
  const Entry* entry_ = nullptr;
  int ranks_ = 0;
  std::unique_ptr<Contender> contender_;
  bool usable_ = false;
};

int Main(int argc, char** argv) {
  const std::optional<Flags> flags = ParseFlags(argc, argv, /*gpu=*/true);
  if (!flags) return 0;
  if (flags->modes == std::vector{Mode::kModel}) return RunModel(*flags);
  // Ranks that share a GPU need a hardware queue each, and no kernel loaded while another spins.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);  // NOLINT(concurrency-mt-unsafe)
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);       // NOLINT(concurrency-mt-unsafe)
  std::optional<Trace> trace;
  if (!flags->trace.empty()) trace.emplace(flags->trace);

  const int devices = allfold_device_count();
  const std::vector<Entry> entries = Entries(*flags, devices < std::ranges::max(flags->ranks));
  if (devices == 0) {
    std::fprintf(stderr, "gpu_bench: skipped, because there is no GPU\n");
    return 77;
  }
  cudaDeviceProp properties;
  Check(cudaGetDeviceProperties(&properties, 0));
  Suite::Describe("gpu", properties.name);
  Suite::Describe("gpus", std::to_string(devices));

  const std::vector<Case> cases = Cases(*flags);
  size_t max_bytes = 0;
  for (const Case& what : cases) max_bytes = std::max(max_bytes, what.bytes);
  Suite suite(flags->json, /*silent=*/false);
  Stage stage(suite, max_bytes, flags->repeats);
  for (const Entry& entry : entries) {
    for (const Case& what : cases) {
      if (entry.serves(what)) suite.Add(what, entry.name, [&] { return stage.Run(entry, what); });
    }
  }
  if (suite.empty() && !cases.empty()) return 77;  // These contenders take none of the cases.
  const int status = suite.Run();
  trace.reset();
  // The results are out and the watchdog is gone, so a peer gets no chance to hang in its clean-up.
  std::_Exit(status);
}

}  // namespace
}  // namespace allfold::bench

int main(int argc, char** argv) { return allfold::bench::Guard(allfold::bench::Main, argc, argv); }
