// The two-level all-reduce. NCCL takes each process for a machine, as it must on one GPU, and
// allfold is told which of them are one. NCCL is slow to start, so each scenario does much with
// few communicators.
#include <algorithm>
#include <atomic>
#include <csignal>
#include <string_view>

#include "tests/multirank/stall.h"
#include "tests/support/batch.h"

namespace allfold::multirank {
namespace {

constexpr Call kFusedNorm = {.collective = ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM,
                             .count = uint64_t{3} * 517,
                             .columns = 517};

// A placement has a letter for each rank, which names its machine.
Options Placed(const Rank& rank, std::string_view placement, Options options = {}) {
  options.insert(options.begin(), {{"host_id", std::string(1, placement.at(rank.index()))},
                                   {"algorithm", "two_level"}});
  return options;
}

uint64_t TwoLevelCalls(const Comm& comm) {
  uint64_t calls = 0;
  uint64_t bytes = 0;
  Must(allfold_comm_get_counters(comm.get(), ALLFOLD_BACKEND_NCCL, ALLFOLD_ALGORITHM_TWO_LEVEL,
                                 &calls, &bytes));
  return calls;
}

// Runs `calls` eagerly and in a graph. That many of them must take two levels.
void CheckCalls(Comm& comm, const Calls& calls, size_t in_two_levels,
                Where where = Where::current()) {
  Batch batch(comm, calls);
  const uint64_t before = TwoLevelCalls(comm);
  batch.Run(where);
  const uint64_t made = TwoLevelCalls(comm) - before;
  Require(made == in_two_levels, Text(in_two_levels, " calls in two levels, not ", made), where);
  batch.Replay(*batch.Capture(CaptureMode::kGlobal), where);
}

void CheckSizes(Comm& comm, Where where = Where::current()) {
  const Calls calls = {
      {.count = 0},
      {.type = Type::kInt8, .count = 1},
      {.count = 4096, .in_place = true, .late_inputs = true},
      {.type = Type::kInt64, .count = 1001, .misaligned = true, .overwritten = true},
      {.type = Type::kFloat32, .count = 600'003, .in_place = true, .misaligned = true},
      kFusedNorm};
  CheckCalls(comm, calls, calls.size(), where);
}

// The reference cannot know the order of the sum, so the ranks compare their results.
void CheckSameBits(Rank& rank, Comm& comm) {
  constexpr size_t kCount = 1003;
  const Bytes input = Generate(Type::kFloat32, kCount, Flavour::kOrdinary, 5, rank.index());
  const auto memory = rank.Allocate(input.size());
  std::ranges::copy(input, memory->mirror());
  rank.stream().Copy(memory->data(), memory->mirror(), input.size());
  Must(allfold_comm_all_reduce(comm.get(), memory->data(), kCount, ALLFOLD_DTYPE_FLOAT32,
                               ALLFOLD_OP_SUM, rank.stream().handle(), memory->data()));
  rank.stream().Copy(memory->mirror(), memory->data(), input.size());
  Must(comm.Wait());
  const size_t hash = std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(memory->mirror()), input.size()});
  Require(rank.Exchange(hash)[0] == hash, "the bits that rank 0 has");
}

SCENARIO(TwoLevels, EveryTypeAndOperator, .nccl = "p4") {
  Comm comm = rank.Join(Placed(rank, "abab", {{"workspace_size", "1M"}}));
  CheckSizes(comm);
  Calls calls;
  size_t in_two_levels = 0;
  for (const Type type : reference::Types()) {
    for (const Op op : OpsOf(type)) {
      const bool taken = type <= Type::kBfloat16 && op < Op::kAvg;
      if (!taken && type != Type::kInt32 && op != Op::kSum) continue;
      in_two_levels += taken ? 1 : 0;
      const size_t variant = calls.size() / 3;
      calls.push_back({.type = type,
                       .op = op,
                       .count = variant % 2 == 0 ? 2048U : 1531U,
                       .in_place = variant % 4 >= 2,
                       .misaligned = variant % 3 == 0});
    }
  }
  calls.push_back({.collective = ALLFOLD_COLLECTIVE_REDUCE_SCATTER});
  calls.push_back({.collective = ALLFOLD_COLLECTIVE_SEND_RECEIVE});
  CheckCalls(comm, calls, in_two_levels);

  // Calls on two streams and two routes share the workspace.
  Batch mixed(comm, {{.count = 200'000}, {.type = Type::kInt16}, {}, {.op = Op::kAvg}, {}});
  mixed.Load();
  Must(comm.Wait());
  for (size_t i = 0; i < mixed.size(); ++i) Must(mixed.Issue(i, static_cast<int>(i % 2)));
  Must(mixed.Finish());
}

SCENARIO(TwoLevels, UnevenMachinesRestartAndFinishWhenFreed, .nccl = "p4") {
  Comm comm = rank.Join(Placed(rank, "abaa", {{"workspace_size", "1M"}}));
  CheckSizes(comm);
  CheckSameBits(rank, comm);
  Batch batch(comm, {{}, kFusedNorm});
  {
    const auto graph = batch.Capture();
    MustFail(allfold_comm_shutdown(comm.get()), ALLFOLD_ERROR_CODE_INVALID_STATE, "graph");
    batch.Replay(*graph);
  }
  Must(allfold_comm_shutdown(comm.get()));
  MustFail(batch.Issue(), ALLFOLD_ERROR_CODE_INVALID_STATE, "shut down");
  Must(allfold_comm_restart(comm.get()));
  batch.Run();

  // Rank 0 leaves with a replay on its stream, and its goodbye counts each call once.
  const auto graph = batch.Capture();
  batch.Load();
  if (rank.index() == 0) {
    graph->Launch();
    comm.Free();
  }
  rank.Barrier();
  if (comm) {
    graph->Launch();
    Must(comm.Wait());
  }
  batch.Verify();
  rank.Barrier();
  if (comm) MustBlame(batch.Try(), ALLFOLD_ERROR_CODE_PEER_LOST, 0);
}

SCENARIO(TwoLevels, OptionsChooseTheSizes, .nccl = "p4") {
  Comm comm = rank.Join(Placed(
      rank, "aabb",
      {{"algorithm", "auto"}, {"two_level_min_size", "1 KiB"}, {"two_level_max_size", "8k"}}));
  CheckCalls(comm, {{.count = 511}, {.count = 512}, {.count = 4096}, {.count = 4097}}, 2);
  Comm inside = rank.Group(comm, {2, 3}, {{"algorithm", "two_level"}});
  if (inside) Batch(inside, {{}}).Run();
  Require(!inside || TwoLevelCalls(inside) == 0, "a group inside a machine to be native");
  rank.Barrier();
}

SCENARIO(TwoLevels, AllDoWithoutIfOneMachineHasNoPeerAccess, .nccl = "p4") {
  std::atomic<int> warnings = 0;
  const Config config =
      rank.Configure(Placed(rank, "aabb",
                            {{"log", "warn"},
                             {"workspace_memory", "auto"},
                             {"testing.fail_peer_check", rank.is_last() ? "1" : "0"}}));
  const auto count = [](void* context, allfold_log_level, const char* message) {
    *static_cast<std::atomic<int>*>(context) +=
        std::strstr(message, "no two-level all-reduce: rank 2 has no peer") != nullptr ? 1 : 0;
  };
  Must(allfold_config_set_log_callback(config.get(), count, &warnings));
  Comm comm;
  Must(rank.TryJoin(config, comm));
  Require(warnings == 1, Text("one warning, not ", warnings.load()));
  CheckCalls(comm, {{}}, 0);
}

SCENARIO(TwoLevels, TwoMachinesOfFourAndAnUnevenGroup, .nccl = "p8") {
  Comm comm = rank.Join(Placed(rank, "aaaabbbb"));
  CheckSizes(comm);
  // Four, two and one. A large call on three machines takes a second exchange.
  Comm uneven = rank.Group(comm, {0, 1, 2, 3, 4, 5, 7},
                           {{"host_id", std::string(1, "aaaabbbc"[rank.index()])}});
  if (uneven) {
    Batch(uneven, {{.count = 1001}, {.type = Type::kFloat32, .count = 250'003}}).Run();
    Require(TwoLevelCalls(uneven) == 2, "a group across machines to take two levels");
  }
  rank.Barrier();
}

// No test target has it; see docs/development.md.
SCENARIO(Manual, TwoMachinesOfEight, .nccl = "p16") {
  Comm comm = rank.Join(Placed(rank, "aaaaaaaabbbbbbbb"));
  CheckCalls(comm, {{.count = 8192}, {.type = Type::kFloat32, .count = 100'003}, kFusedNorm}, 3);
}

// Rank 2 waits for it inside its machine, and the others for both of them across.
SCENARIO(Failure, TwoLevelsNameTheLateRank, .nccl = "p4") {
  Stall stall(rank, {.count = 20'001}, true, Placed(rank, "aabb"), 1);
  Require(TwoLevelCalls(stall.comm()) == 1, "a call in two levels");
  MustBlame(stall.Without(3, [] {}), ALLFOLD_ERROR_CODE_TIMEOUT, 3);
}

SCENARIO(Failure, TwoLevelsCatchAMismatchInsideAMachine, .nccl = "p4") {
  Comm comm = rank.Join(Placed(rank, "abbb"));
  Batch batch(comm, {{.op = rank.is_last() ? Op::kMax : Op::kSum}});
  batch.Load();
  // A kernel knows only the calls that have arrived, so the odd one comes last.
  rank.Barrier();
  if (rank.is_last()) Sleep(0.3);
  static_cast<void>(batch.Issue());
  rank.stream().Drain();
  const Outcome outcome = comm.AwaitFailure();
  MustFail(outcome, ALLFOLD_ERROR_CODE_MISMATCH, "rank 3 called all_reduce(2048 x bfloat16, max)");
  rank.Quietly([] {});
}

SCENARIO(Failure, TwoLevelsCarryOnWithoutAKilledRank, .nccl = "p4") {
  Comm comm = rank.Join(Placed(rank, "aabb"));
  {
    Batch batch(comm, {{.count = 20'001}, kFusedNorm});
    const auto graph = batch.Capture();
    batch.Replay(*graph);
    batch.Load();
    if (rank.index() != 2) graph->Launch();
    rank.Barrier();
    if (rank.index() == 2) {
      rank.Go();
      std::raise(SIGKILL);
    }
    MustBlame(comm.AwaitFailure(), ALLFOLD_ERROR_CODE_PEER_LOST, 2);
    batch.VerifyNotANumber();
  }
  allfold_comm* handle = nullptr;
  Must(allfold_comm_new_from_survivors(comm.get(), nullptr, &handle));
  Comm successor = rank.Adopt(handle);
  rank.Quietly([&] { comm.Free(); });
  CheckCalls(successor, {{.count = 20'001}}, 1);
}

}  // namespace
}  // namespace allfold::multirank
