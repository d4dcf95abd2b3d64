// Times one contender on one case, the same way for all.
//
// Ranks that share a GPU deadlock if one waits for the whole device while another's kernel waits
// for it. So whatever may do that (instantiating, uploading and destroying graphs, registering) is
// a step of its own, taken by all ranks while every stream is idle.
#include <cuda.h>

#include <algorithm>
#include <chrono>
#include <map>

#include "bench/gpu/contender.h"
#include "bench/gpu/kernels.h"

namespace allfold::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kGraphCalls = 96;
constexpr int kEagerCalls = 32;
constexpr int kTrialCalls = 16;
constexpr int kLeastCalls = 4;
constexpr int kTrialRepeats = 3;
constexpr int kHostTimeRepeatFactor = 15;           // The host's clock is the noisier one.
constexpr size_t kBytesPerRun = size_t{512} << 20;  // Over all ranks; fewer calls above it.
constexpr size_t kLinkBytesPerRun = size_t{32} << 20;
constexpr int kLeastLinkCalls = 2;
constexpr uint64_t kGateNanoseconds = 50'000'000;

int Calls(const Case& what) {
  const size_t most = what.captured() ? kGraphCalls : kEagerCalls;
  const bool link = what.mode == Mode::kHostMemory;
  const size_t fitting = (link ? kLinkBytesPerRun : kBytesPerRun) / (what.bytes * what.ranks);
  return static_cast<int>(std::clamp<size_t>(fitting, link ? kLeastLinkCalls : kLeastCalls, most));
}

// The runtime describes only its own kernels, and allfold and NCCL each link another copy of it.
int LargestGrid(cudaGraph_t graph) {
  static const auto get_parameters = [] {
    void* function = nullptr;
    Check(cudaGetDriverEntryPointByVersion("cuGraphKernelNodeGetParams", &function, 12000,
                                           cudaEnableDefault, nullptr));
    return reinterpret_cast<decltype(&cuGraphKernelNodeGetParams)>(function);
  }();
  size_t count = 0;
  Check(cudaGraphGetNodes(graph, nullptr, &count));
  std::vector<cudaGraphNode_t> nodes(count);
  Check(cudaGraphGetNodes(graph, nodes.data(), &count));
  unsigned largest = 0;
  for (cudaGraphNode_t node : nodes) {
    cudaGraphNodeType type = cudaGraphNodeTypeEmpty;
    Check(cudaGraphNodeGetType(node, &type));
    CUDA_KERNEL_NODE_PARAMS parameters = {};
    if (type == cudaGraphNodeTypeKernel && get_parameters != nullptr &&
        get_parameters(node, &parameters) == CUDA_SUCCESS) {
      largest = std::max(largest, parameters.gridDimX * parameters.gridDimY);
    }
  }
  return static_cast<int>(largest);
}

// Lines the ranks up: no stream starts until every rank has queued all its work.
class Gate {
 public:
  explicit Gate(const Team& team) : signals_(team.signals()), ticket_(signals_->open_gate + 1) {}
  void Hold(const Rank& rank) const { LaunchGate(rank, signals_, ticket_, kGateNanoseconds); }
  void Open() const { signals_->open_gate = ticket_; }
  bool gave_up() const { return signals_->late_gate == ticket_; }

 private:
  volatile Signals* signals_;
  uint32_t ticket_;
};

class Timer {
 public:
  Timer(Team& team, Contender& contender, const Case& what)
      : team_(team), contender_(contender), what_(what) {}

  Result Time(const Variant& variant, int calls, int repeats) {
    const RankFunction work = [&](const Rank& rank) {
      for (int call = 0; call < calls; ++call) {
        if (what_.mode == Mode::kAfterKernel) {
          LaunchCopy(rank, rank.source.get(), what_.bytes, rank.input.get());
        }
        variant.call(rank);
      }
    };
    // Whatever a contender sets up on first use happens here, outside any capture.
    team_.Run(variant.call);
    team_.Drain();

    if (what_.mode == Mode::kHostTime) return TimeHost(variant, calls, repeats);
    Result result = what_.captured() ? TimeGraph(work, repeats) : Sample(work, repeats);
    result.microseconds /= calls;
    result.variant = variant.name + result.variant;
    return result;
  }

  // Checks what Time left, and returns the error if there is one.
  std::string Verify(const Variant& variant) {
    if (variant.in_place) {
      // Each timed call added up the sums of the one before.
      Fill();
      team_.Run([&](const Rank& rank) {
        variant.call(rank);
        LaunchCopy(rank, rank.input.get(), what_.bytes, rank.output.get());
      });
      team_.Drain();
    }
    team_.signals()->wrong_element = 0;
    team_.ForEach([&](const Rank& rank) { LaunchVerify(rank, what_, seed_, team_.signals()); });
    team_.Drain();
    const uint32_t wrong = team_.signals()->wrong_element;
    if (wrong == 0) return "";
    return "element " + std::to_string(wrong - 1) + " is wrong (" + variant.name + ")";
  }

 private:
  // New data and poisoned outputs, so that only the calls that follow can pass the check.
  void Fill() {
    seed_ = team_.signals()->open_gate + 1;
    team_.ForEach([&](const Rank& rank) { LaunchFill(rank, what_, seed_); });
    team_.Drain();
  }

  Result TimeGraph(const RankFunction& work, int repeats) {
    std::vector<Graph> graphs(team_.size());
    std::vector<GraphExec> execs(team_.size());
    team_.Run([&](const Rank& rank) { contender_.BeforeCapture(rank); });
    team_.Run(
        [&](const Rank& rank) { graphs[rank.index] = Capture(rank.stream, [&] { work(rank); }); });
    team_.Run([&](const Rank& rank) { contender_.AfterCapture(rank); });
    team_.Run([&](const Rank& rank) {
      execs[rank.index] = Instantiate(graphs[rank.index], rank.stream);
    });
    team_.Drain();

    const RankFunction replay = [&](const Rank& rank) {
      Check(cudaGraphLaunch(execs[rank.index].get(), rank.stream));
    };
    team_.Run(replay);
    team_.Drain();
    Result result = Sample(replay, repeats);
    if (what_.mode == Mode::kGraph) result.blocks = LargestGrid(graphs[0].get());

    execs.clear();
    graphs.clear();
    team_.Run([&](const Rank& rank) { contender_.AfterGraph(rank); });
    return result;
  }

  Result Sample(const RankFunction& work, int repeats) {
    Fill();
    std::vector<double> samples;
    int ragged = 0;
    for (int repeat = 0; repeat < repeats; ++repeat) {
      const Gate gate(team_);
      samples.push_back(GpuTime(gate, work));
      if (gate.gave_up()) ++ragged;
    }
    Result result;
    result.microseconds = Median(samples);
    if (2 * ragged >= repeats) result.variant = ", ranks not lined up";
    return result;
  }

  double GpuTime(const Gate& gate, const RankFunction& work) {
    team_.Run([&](const Rank& rank) {
      gate.Hold(rank);
      Check(cudaEventRecord(rank.start.get(), rank.stream));
      work(rank);
      Check(cudaEventRecord(rank.stop.get(), rank.stream));
    });
    gate.Open();
    team_.Drain();
    float slowest = 0;
    team_.ForEach([&](const Rank& rank) {
      float milliseconds = 0;
      Check(cudaEventElapsedTime(&milliseconds, rank.start.get(), rank.stop.get()));
      slowest = std::max(slowest, milliseconds);
    });
    return 1e3 * slowest;
  }

  // A launch's cost drifts by more than a call adds to it, so each run of calls is paired with a
  // run of bare launches, and the two take turns to go first.
  Result TimeHost(const Variant& variant, int calls, int repeats) {
    Fill();
    std::vector<double> times;
    std::vector<double> extras;
    for (int repeat = 0; repeat < repeats * kHostTimeRepeatFactor; ++repeat) {
      const bool bare_first = repeat % 2 == 0;
      double bare = bare_first ? HostTime(LaunchEmpty, calls) : 0;
      times.push_back(HostTime(variant.call, calls));
      if (!bare_first) bare = HostTime(LaunchEmpty, calls);
      extras.push_back(times.back() - bare);
    }
    Result result;
    result.microseconds = Median(times);
    result.variant = variant.name;
    result.details["over_launch"] = Median(extras);
    return result;
  }

  // The ranks take turns, since threads that launch together mostly wait for the driver's lock.
  double HostTime(const RankFunction& call, int calls) {
    const Gate gate(team_);
    std::chrono::duration<double, std::micro> total{};
    team_.ForEach([&](const Rank& rank) {
      gate.Hold(rank);
      const Clock::time_point start = Clock::now();
      for (int made = 0; made < calls; ++made) call(rank);
      total += Clock::now() - start;
    });
    gate.Open();
    team_.Drain();
    return total.count() / team_.size() / calls;
  }

  Team& team_;
  Contender& contender_;
  const Case& what_;
  uint32_t seed_ = 0;
};

}  // namespace

Result Measure(Team& team, Contender& contender, const Case& what, int repeats, bool verify) {
  const std::vector<Variant> variants = contender.Variants(what);
  if (variants.empty()) {
    Result result;
    result.left_out = "its blocks cannot all be resident, or it does not take this shape";
    return result;
  }

  Timer timer(team, contender, what);
  const int calls = Calls(what);
  std::multimap<double, const Variant*> fastest;
  for (const Variant& variant : variants) {
    const int few = std::min(calls, kTrialCalls);
    fastest.emplace(variants.size() > 1 ? timer.Time(variant, few, kTrialRepeats).microseconds : 0,
                    &variant);
  }
  const auto run = [&](const Variant& variant) {
    Result result = timer.Time(variant, calls, repeats);
    result.variant += contender.Conclude();
    if (verify) result.error = timer.Verify(variant);
    return result;
  };
  const Variant& best = *fastest.begin()->second;
  Result result = run(best);
  // With two ranks, a one-shot moves no more bytes than a two-shot.
  if (best.one_shot && what.ranks > 2) {
    result.details["one_shot"] = 1;
    const auto other =
        std::ranges::find_if(fastest, [](const auto& one) { return !one.second->one_shot; });
    if (other != fastest.end() && result.error.empty()) {
      const Result second = run(*other->second);
      result.details["two_shot"] = second.microseconds;
      result.error = second.error;
    }
  }
  if (!result.error.empty()) result.microseconds = 0;
  return result;
}

void WarmUp(Team& team) {
  const Clock::time_point end = Clock::now() + std::chrono::milliseconds(100);
  while (Clock::now() < end) {
    team.ForEach([&](const Rank& rank) {
      LaunchCopy(rank, rank.source.get(), team.max_bytes(), rank.input.get());
    });
    team.Drain();
  }
}

}  // namespace allfold::bench
