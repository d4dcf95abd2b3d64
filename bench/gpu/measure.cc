// Ranks that share a GPU deadlock if one waits for the whole device while another's kernel waits
// for it. So whatever may do that (instantiating, uploading and destroying graphs, registering) is
// a step of its own, taken by all ranks while every stream is idle.
// Times one contender on one case, the same way for all.
#include <cuda.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "bench/gpu/contender.h"
#include "bench/gpu/kernels.h"

namespace allfold::bench {
namespace {

using Clock = std::chrono::steady_clock;
using Graph = client::Owner<CUgraph_st, cudaGraphDestroy>;
using GraphExec = client::Owner<CUgraphExec_st, cudaGraphExecDestroy>;

constexpr int kGraphCalls = 96;
constexpr int kEagerCalls = 32;
constexpr int kTrialCalls = 16;
constexpr int kLeastCalls = 4;
constexpr int kTrialRepeats = 3;
constexpr int kHostTimeRepeatFactor = 5;            // The host's clock is the noisier one.
constexpr size_t kBytesPerRun = size_t{512} << 20;  // Over all ranks; fewer calls above it.
constexpr uint64_t kGateNanoseconds = 50'000'000;

int Calls(const Case& what) {
  const size_t most = what.captured() ? kGraphCalls : kEagerCalls;
  return static_cast<int>(
      std::clamp<size_t>(kBytesPerRun / (what.bytes * what.ranks), kLeastCalls, most));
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

Graph Capture(const Rank& rank, const RankFunction& work) {
  Check(cudaStreamBeginCapture(rank.stream, cudaStreamCaptureModeRelaxed));
  cudaGraph_t graph = nullptr;
  try {
    work(rank);
  } catch (...) {
    if (cudaStreamEndCapture(rank.stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  Check(cudaStreamEndCapture(rank.stream, &graph));
  return Graph(graph);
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

    Result result = what_.captured() ? TimeGraph(work, repeats) : Sample(work, repeats);
    result.microseconds /= calls;
    result.variant = variant.name + result.variant;
    return result;
  }

  uint32_t seed() const { return seed_; }

 private:
  Result TimeGraph(const RankFunction& work, int repeats) {
    std::vector<Graph> graphs(team_.size());
    std::vector<GraphExec> execs(team_.size());
    team_.Run([&](const Rank& rank) { contender_.BeforeCapture(rank); });
    team_.Run([&](const Rank& rank) { graphs[rank.index] = Capture(rank, work); });
    team_.Run([&](const Rank& rank) { contender_.AfterCapture(rank); });
    team_.Run([&](const Rank& rank) {
      cudaGraphExec_t exec = nullptr;
      Check(cudaGraphInstantiate(&exec, graphs[rank.index].get(), 0));
      execs[rank.index].reset(exec);
      Check(cudaGraphUpload(exec, rank.stream));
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
    // New data and poisoned outputs, so that only the timed calls can pass the check.
    seed_ = team_.signals()->open_gate + 1;
    team_.ForEach([&](const Rank& rank) { LaunchFill(rank, what_, seed_); });
    team_.Drain();

    std::vector<double> samples;
    int ragged = 0;
    for (int repeat = 0; repeat < repeats; ++repeat) {
      const Gate gate(team_);
      samples.push_back(what_.mode == Mode::kHostTime ? HostTime(gate, work) : GpuTime(gate, work));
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

  // The ranks take turns, since threads that launch together mostly wait for the driver's lock.
  double HostTime(const Gate& gate, const RankFunction& work) {
    std::chrono::duration<double, std::micro> total{};
    team_.ForEach([&](const Rank& rank) {
      gate.Hold(rank);
      const Clock::time_point start = Clock::now();
      work(rank);
      total += Clock::now() - start;
    });
    gate.Open();
    team_.Drain();
    return total.count() / team_.size();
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
  const Variant* best = &variants.front();
  if (variants.size() > 1) {
    double fastest = INFINITY;
    for (const Variant& variant : variants) {
      const Result trial = timer.Time(variant, std::min(calls, kTrialCalls), kTrialRepeats);
      if (trial.microseconds >= fastest) continue;
      fastest = trial.microseconds;
      best = &variant;
    }
  }
  if (what.mode == Mode::kHostTime) repeats *= kHostTimeRepeatFactor;
  Result result = timer.Time(*best, calls, repeats);
  result.variant += contender.Conclude();
  if (!verify) return result;

  team.signals()->wrong_element = 0;
  team.ForEach([&](const Rank& rank) { LaunchVerify(rank, what, timer.seed(), team.signals()); });
  team.Drain();
  if (const uint32_t wrong = team.signals()->wrong_element; wrong != 0) {
    result.microseconds = 0;
    result.error = "element " + std::to_string(wrong - 1) + " is wrong (" + result.variant + ")";
  }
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
