#include "bench/gpu/model/model.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>

#include "bench/gpu/build.h"
#include "bench/gpu/kernels.h"
#include "bench/gpu/model/calls.h"
#include "bench/gpu/model/decoder.h"
#include "bench/gpu/model/pair.h"
#include "bench/gpu/nccl_library.h"
#include "bench/suite.h"

namespace allfold::bench {
namespace {

using Clock = std::chrono::steady_clock;
using Failures = std::vector<std::pair<std::string, std::string>>;  // Names and messages.
using Row = std::array<uint16_t, kHidden>;

constexpr int kSteps = 16;  // In one turn, after one that is not counted.
constexpr unsigned kSetUpSeconds = 40;
constexpr std::chrono::seconds kTurnLimit(10);
constexpr double kTimeSlice = 200;  // In microseconds. No call takes this long unless it meets one.

struct Player {
  std::string name, variant;
  Reducer reducer;
  std::function<void()> check;  // Throws an asynchronous error.
  std::function<void()> abort;  // Ends kernels that have no timeout.
  std::vector<DeviceMemory> buffers;
  GraphExec graph = nullptr;
  Sum last = {};
  std::array<std::vector<CallTime>, kModelRanks> calls = {};
};

Row Read(const void* data) {
  Row row;
  Check(cudaMemcpy(row.data(), data, kRowBytes, cudaMemcpyDeviceToHost));
  return row;
}

float Widen(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// One rank's side of the benchmark.
class Game {
 public:
  Game(const Pair& pair, int device, int share)
      : pair_(pair),
        device_(device),
        share_(share),
        stream_(NewStream()),
        decoder_(pair.rank(), share) {}

  void AddAllfold(const Tuning& tuning, const std::vector<Operation>& operations) {
    const Build build(tuning.library);
    const Build::Comm comm = build.Join(pair_.Broadcast(build.NewId()), pair_.rank(), kModelRanks,
                                        device_, tuning.options);
    const auto stream = reinterpret_cast<uintptr_t>(stream_.get());
    for (const Operation operation : operations) {
      const bool fused = operation == Operation::kRmsNorm;
      const auto launch = [=](const Sum& sum) {
        constexpr allfold_dtype kType = ALLFOLD_DTYPE_BFLOAT16;
        build.Check(fused ? build.comm_all_reduce_rms_norm(comm.get(), sum.partial, sum.residual,
                                                           sum.weight, 1, kHidden, kType, kEpsilon,
                                                           stream, sum.output, sum.residual_output)
                          : build.comm_all_reduce(comm.get(), sum.partial, kHidden, kType,
                                                  ALLFOLD_OP_SUM, stream, sum.total));
      };
      players_.push_back({tuning.name,
                          "",
                          {partial_.get(), total_.get(), fused, launch},
                          [=] { build.Check(build.comm_check(comm.get())); },
                          [] {},
                          {}});
    }
  }

  void AddNccl(const NcclLibrary& nccl, bool symmetric) {
    void* comm = nccl.Join(pair_.Broadcast(pair_.rank() == 0 ? nccl.NewId() : allfold_unique_id{}),
                           pair_.rank(), kModelRanks, std::min(share_, 8), false);
    std::vector<DeviceMemory> buffers = {partial_, total_};
    for (DeviceMemory& buffer : buffers) {
      if (!symmetric) break;
      buffer = nccl.Allocate(kRowBytes);
      nccl.Register(comm, buffer.get(), kRowBytes);
    }
    const auto launch = [=, stream = stream_.get()](const Sum& sum) {
      nccl.Sum(comm, sum.partial, kHidden, ALLFOLD_DTYPE_BFLOAT16, stream, sum.total);
    };
    players_.push_back({symmetric ? "nccl_symmetric" : "nccl",
                        nccl.Version(),
                        {buffers[0].get(), buffers[1].get(), false, launch},
                        [] {},
                        [=] { nccl.Abort(comm); },
                        buffers});
  }

  void Play(int turns) {
    for (Player& player : players_) {
      // Whatever a contender sets up on first use happens here, outside the capture.
      Together(player, [&] { decoder_.Step(stream_.get(), player.reducer); });
      const Graph graph = Capture(
          stream_.get(), [&] { player.last = decoder_.Step(stream_.get(), player.reducer); });
      player.graph = Instantiate(graph, stream_.get());
    }
    for (int turn = 0; turn < turns; ++turn) {
      for (Player& player : players_) TakeTurn(player);
    }
  }

  const std::vector<Player>& players() const { return players_; }

 private:
  // Both ranks start `work` or neither does, and it leaves no kernel running.
  void Together(const Player& player, const std::function<void()>& work) {
    pair_.Swap('.');
    std::exception_ptr error;
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
    const Clock::time_point deadline = Clock::now() + kTurnLimit;
    while (cudaStreamQuery(stream_.get()) == cudaErrorNotReady && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    const bool late = Clock::now() >= deadline;
    if (late) player.abort();
    Check(cudaStreamSynchronize(stream_.get()));
    if (error) std::rethrow_exception(error);
    player.check();
    if (late) throw std::runtime_error(player.name + " hung");
  }

  void TakeTurn(Player& player) {
    TakeRecorded();
    Together(player, [&] {
      for (int step = 0; step <= kSteps; ++step) {
        Check(cudaGraphLaunch(player.graph.get(), stream_.get()));
      }
    });
    Verify(player);
    const std::vector<CallTime> found = FindCalls(TakeRecorded());
    std::array<CallTime, size_t{kSteps} * kSumsPerStep> own;
    if (found.size() != own.size() + kSumsPerStep) {
      throw std::runtime_error("the trace of " + player.name + " has " +
                               std::to_string(found.size()) + " calls, and not " +
                               std::to_string(own.size() + kSumsPerStep));
    }
    std::copy(found.begin() + kSumsPerStep, found.end(), own.begin());
    std::ranges::copy(own, std::back_inserter(player.calls[0]));
    std::ranges::copy(pair_.Swap(own), std::back_inserter(player.calls[1]));
  }

  // The last sum's inputs are still in place, and every earlier sum had others.
  void Verify(const Player& player) const {
    const Row own = Read(player.last.partial);
    const Row other = pair_.Swap(own);
    const Row residual = Read(player.last.residual);
    const Row result = Read(player.last.residual_output);
    for (size_t i = 0; i < own.size(); ++i) {
      const float sum = Widen(own[i]) + Widen(other[i]);
      const float expected = sum + Widen(residual[i]);
      const float two_roundings = (std::abs(sum) + std::abs(expected)) / 128;
      if (std::abs(Widen(result[i]) - expected) <= two_roundings) continue;
      throw std::runtime_error("element " + std::to_string(i) + " of " + player.name + " is wrong");
    }
  }

  const Pair& pair_;
  int device_;
  int share_;
  Stream stream_;
  Decoder decoder_;
  DeviceMemory partial_ = Allocate(kRowBytes);
  DeviceMemory total_ = Allocate(kRowBytes);
  std::vector<Player> players_;
};

Result Summarise(const Player& player) {
  const CallTime time = Typical(player.calls[0], player.calls[1]);
  if (time.total() > kTimeSlice)
    throw std::runtime_error("the ranks took turns: one GPU needs MPS");
  Result result;
  result.microseconds = time.total();
  result.variant = player.variant;
  result.details = {
      {"gap_before", time.gap_before}, {"duration", time.duration}, {"gap_after", time.gap_after}};
  return result;
}

int Report(const Game& game, const Failures& failures, const Flags& flags) {
  Suite suite(flags.json, /*silent=*/false);
  const auto case_of = [](Operation operation) {
    return Case{operation, Mode::kModel, ALLFOLD_DTYPE_BFLOAT16, kModelRanks, 1, kRowBytes};
  };
  for (const auto& failure : failures) {
    suite.Add(case_of(flags.operations.front()), failure.first,
              [&]() -> Result { throw std::runtime_error(failure.second); });
  }
  for (const Player& player : game.players()) {
    const Operation operation = player.reducer.fused ? Operation::kRmsNorm : Operation::kAllReduce;
    suite.Add(case_of(operation), player.name, [&] { return Summarise(player); });
  }
  return suite.Run();
}

}  // namespace

int RunModel(const Flags& flags) {
  std::vector<std::string> known = {"allfold"};
  if (!flags.nccl.empty()) known.insert(known.end(), {"nccl", "nccl_symmetric"});
  flags.RequireKnown(known);
  std::vector<Tuning> tunings = flags.tunings;
  if (flags.Selects("allfold")) tunings.insert(tunings.begin(), {"allfold", {}, false});

  const Pair pair;
  const int devices = allfold_device_count();
  if (devices == 0) {
    if (pair.rank() == 0) std::fprintf(stderr, "gpu_bench: skipped, because there is no GPU\n");
    return 77;
  }
  alarm(kSetUpSeconds);  // No kernel waits for a peer yet, so a rank that hangs may be ended.
  NcclLibrary::Prepare(devices < kModelRanks);
  StartRecording();
  const int device = pair.rank() % devices;
  Check(cudaSetDevice(device));
  cudaDeviceProp properties;
  Check(cudaGetDeviceProperties(&properties, device));
  Suite::Describe("gpu", properties.name);
  Suite::Describe("gpus", std::to_string(devices));

  Game game(pair, device, properties.multiProcessorCount / (devices == 1 ? kModelRanks : 1));
  Failures failures;
  for (const Tuning& tuning : tunings) {
    // allfold fails to join on both ranks or on neither, so the other builds can still play.
    try {
      game.AddAllfold(tuning, flags.operations);
    } catch (const std::runtime_error& error) {
      failures.emplace_back(tuning.name, error.what());
    }
  }
  for (const bool symmetric : {false, true}) {
    if (flags.nccl.empty() || !flags.Selects(symmetric ? "nccl_symmetric" : "nccl")) continue;
    game.AddNccl(NcclLibrary(flags.nccl), symmetric);
  }
  alarm(0);
  game.Play(flags.repeats);
  const int status = pair.rank() == 0 ? Report(game, failures, flags) : 0;
  // Both streams are idle, and a peer gets no chance to hang in its clean-up.
  pair.Swap('.');
  std::_Exit(status);
}

}  // namespace allfold::bench
