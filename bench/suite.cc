#include "bench/suite.h"

#include <benchmark/benchmark.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

namespace allfold::bench {
namespace {

using Clock = std::chrono::steady_clock;

// bench/results.py parses this.
std::string BenchmarkName(const Case& what, const std::string& contender) {
  return Name(what.operation) + "/" + Name(what.mode) + "/" + Name(what.dtype) +
         "/ranks:" + std::to_string(what.ranks) + "/rows:" + std::to_string(what.rows) +
         "/bytes:" + std::to_string(what.bytes) + "/" + contender;
}

}  // namespace

// It writes the JSON itself, in place of --benchmark_out, so that the watchdog can finish the file.
class Suite::State : public benchmark::BenchmarkReporter {
 public:
  State(const std::string& json_path, bool silent) : silent_(silent) {
    if (!silent && !json_path.empty()) {
      file_.open(json_path);
      if (!file_) throw std::runtime_error("cannot write " + json_path);
    }
    json_.SetOutputStream(&file_);
  }

  bool ReportContext(const Context& context) override {
    const std::scoped_lock lock(mutex_);
    return json_.ReportContext(context);
  }

  void ReportRuns(const std::vector<Run>& runs) override {
    const std::scoped_lock lock(mutex_);
    json_.ReportRuns(runs);
  }

  void Add(Record record, std::function<Result()> measure) {
    const std::string name = BenchmarkName(record.what, record.contender);
    auto body = [this, record = std::move(record), measure = std::move(measure)](
                    benchmark::State& state) { Measure(record, measure, state); };
    // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the library owns the benchmark.
    auto* added = benchmark::RegisterBenchmark(name, std::move(body));
    added->Iterations(1)->UseManualTime()->Unit(benchmark::kMicrosecond);
    ++total_;
  }

  bool empty() const { return total_ == 0; }

  void Allow(std::chrono::seconds time) {
    const std::scoped_lock lock(mutex_);
    deadline_ = Clock::now() + time;
  }

  int RunAll() {
    if (total_ == 0) throw std::invalid_argument("the flags select no case");
    const std::jthread watchdog([this](const std::stop_token& stop) { Watch(stop); });
    benchmark::RunSpecifiedBenchmarks(this);
    const std::scoped_lock lock(mutex_);
    deadline_ = Clock::time_point::max();
    Finish();
    const auto failed = [](const Record& record) { return !record.result.error.empty(); };
    return std::ranges::any_of(records_, failed) ? 1 : 0;
  }

 private:
  void Measure(const Record& record, const std::function<Result()>& measure,
               benchmark::State& state) {
    Begin(record);
    Result result;
    try {
      result = measure();
    } catch (const std::exception& error) {
      result.error = error.what();
    }
    if (!result.error.empty()) state.SkipWithError(result.error);
    if (!result.left_out.empty()) state.SkipWithMessage(result.left_out);
    while (state.KeepRunning()) state.SetIterationTime(result.microseconds * 1e-6);
    if (result.blocks > 0) state.counters["blocks"] = result.blocks;
    for (const auto& [name, value] : result.details) state.counters[name] = value;
    state.SetLabel(result.variant);
    const std::scoped_lock lock(mutex_);
    records_.back().result = result;
  }

  void Begin(const Record& record) {
    const std::scoped_lock lock(mutex_);
    records_.push_back(record);
    if (silent_) return;
    const std::string name = BenchmarkName(record.what, record.contender);
    const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
    if (terminal_) {
      std::fprintf(stderr, "\r\033[K[%zu/%zu] %s", records_.size(), total_, name.c_str());
    } else if (seconds >= next_progress_) {
      std::fprintf(stderr, "[%zu/%zu, %.0f s] %s\n", records_.size(), total_, seconds,
                   name.c_str());
      next_progress_ = seconds + 5;
    }
  }

  void Watch(const std::stop_token& stop) {
    std::condition_variable_any stopped;
    std::unique_lock lock(mutex_);
    while (Clock::now() < deadline_) {
      stopped.wait_for(lock, stop, std::chrono::milliseconds(250), [] { return false; });
      if (stop.stop_requested()) return;
    }
    Record& last = records_.back();
    last.result.error = "it hung, so the cases after it did not run";
    Run run;
    run.run_name.function_name = BenchmarkName(last.what, last.contender);
    run.family_index = run.per_family_instance_index = run.repetition_index = 0;
    run.repetitions = 1;
    run.skipped = benchmark::internal::SkippedWithError;
    run.skip_message = last.result.error;
    json_.ReportRuns({run});
    Finish();
    std::_Exit(1);
  }

  void Finish() {
    json_.Finalize();
    file_.flush();
    if (silent_) return;
    if (terminal_) std::fprintf(stderr, "\r\033[K");
    PrintTables(records_);
    std::fflush(stdout);
  }

  const bool silent_;
  const bool terminal_ = isatty(STDERR_FILENO) != 0;
  const Clock::time_point start_ = Clock::now();
  size_t total_ = 0;

  std::mutex mutex_;  // Guards the rest against the watchdog.
  std::ofstream file_;
  benchmark::JSONReporter json_;
  std::vector<Record> records_;
  Clock::time_point deadline_ = Clock::time_point::max();
  double next_progress_ = 5;
};

Suite::Suite(const std::string& json_path, bool silent)
    : state_(std::make_unique<State>(json_path, silent)) {}

Suite::~Suite() = default;

void Suite::Describe(const std::string& key, const std::string& value) {
  benchmark::AddCustomContext(key, value);
}

void Suite::Add(const Case& what, const std::string& contender, std::function<Result()> measure) {
  state_->Add({what, contender, {}}, std::move(measure));
}

bool Suite::empty() const { return state_->empty(); }

void Suite::Allow(std::chrono::seconds time) { state_->Allow(time); }

int Suite::Run() { return state_->RunAll(); }

}  // namespace allfold::bench
