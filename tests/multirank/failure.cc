// Dead, late, aborting and disagreeing ranks.
#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "tests/multirank/stall.h"
#include "tests/support/batch.h"

namespace allfold::multirank {
namespace {

SCENARIO(Failure, TimeoutNamesTheLateRank, .cpu = "t3 p2", .cuda = "t3 p2", .nccl = "p2") {
  for (const char* algorithm : {"one_shot", "two_shot", "chunked"}) {
    Stall stall(rank, {.count = 20'000}, true, {{"algorithm", algorithm}});
    const double start = rank.Exchange(Now())[0];
    const Outcome outcome = stall.Without(1, [] {});
    MustBlame(outcome, ALLFOLD_ERROR_CODE_TIMEOUT, 1);
    Require(Now() - start > 0.9 * stall.timeout(), "no error before the timeout");
    stall.MustKeep(outcome);
    rank.Barrier();
    if (rank.layout().processes > 1) break;
  }
}

SCENARIO(Failure, AbortReleasesEveryRank, .cpu = "t3 p4", .cuda = "t3 t8 p2", .nccl = "p2") {
  Stall stall(rank, {.collective = ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM, .columns = 512});
  const Outcome outcome = stall.Without(
      1, [&] { std::jthread([&] { allfold_comm_abort(stall.comm().get(), "for maintenance"); }); });
  MustBlame(outcome, ALLFOLD_ERROR_CODE_ABORTED, 1);
  MustFail(outcome, ALLFOLD_ERROR_CODE_ABORTED, "for maintenance");
  stall.MustKeep(outcome);
  stall.CarryOnWithout(ALLFOLD_RANK_NONE);
}

// Calls that are queued behind the one that fails must return too.
SCENARIO(Failure, AbortDuringAReplay, .cuda = "t3 p2", .nccl = "p2") {
  Comm comm = rank.Join({{"one_shot_max_size", "8K"}, {"two_shot_max_size", "16K"}});
  Batch batch(comm, {{.count = 40'000},
                     {.count = 8000},
                     {},
                     {.collective = ALLFOLD_COLLECTIVE_ALL_GATHER},
                     {.collective = ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM, .columns = 512},
                     {.collective = ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM,
                      .count = 6000,
                      .columns = 1200,
                      .norm = 5}});
  const auto graph = batch.Capture();
  batch.Replay(*graph);
  batch.Load();
  if (!rank.is_last()) graph->Launch();
  rank.Barrier();
  if (rank.index() == 0) allfold_comm_abort(comm.get(), nullptr);
  MustBlame(comm.AwaitFailure(), ALLFOLD_ERROR_CODE_ABORTED, 0);
  if (!rank.is_last()) batch.VerifyNotANumber();
}

SCENARIO(Failure, AnInterruptEndsABlockedCall, .cpu = "t2", .cuda = "t2") {
  bool interrupt = false;
  const Config config = rank.Configure();
  Must(allfold_config_set_interrupt_callback(
      config.get(), [](void* flag) { return *static_cast<bool*>(flag); }, &interrupt));
  Comm comm;
  Must(rank.TryJoin(config, comm));
  rank.Barrier();
  interrupt = true;
  if (rank.index() == 0) {
    // On a GPU this interrupts the wait, which leaves the communicator healthy.
    Batch batch(comm, {{}});
    batch.Load();
    const Outcome outcome = batch.Issue();
    MustFail(outcome.ok() ? comm.Wait() : outcome, ALLFOLD_ERROR_CODE_ABORTED, "interrupt");
    if (rank.on_gpu()) Must(allfold_comm_check(comm.get()));
    const int32_t member = 0;
    allfold_comm* group = nullptr;
    MustFail(allfold_comm_new_group(comm.get(), &member, 1, nullptr, &group),
             ALLFOLD_ERROR_CODE_ABORTED, "interrupt");
    batch.VerifyNotANumber();
  }
  MustBlame(comm.AwaitFailure(), ALLFOLD_ERROR_CODE_ABORTED, 0);
}

SCENARIO(Failure, WaitHasADeadline, .cuda = "t2 p2", .nccl = "p2") {
  rank.ForEachMode([&](Comm& comm) {
    Batch batch(comm, {{}});
    batch.Run();
    batch.Load();
    if (rank.index() == 0) {
      Must(batch.Issue());
      for (const int64_t milliseconds : {0, 30}) {
        bool done = true;
        Must(allfold_comm_wait(comm.get(), rank.stream().handle(), milliseconds, &done));
        Require(!done, "the call to wait for its peer");
      }
      Must(allfold_comm_check(comm.get()));
    }
    rank.Barrier();
    if (rank.index() != 0) Must(batch.Issue());
    Must(batch.Finish());
  });
}

SCENARIO(Failure, MismatchedCallsNeverSucceed, .cpu = "t2 t3 p2", .cuda = "t2 t3 t8 p2",
         .nccl = "p2") {
  constexpr Call kLarge{.count = 40'000};
  constexpr Call kTranspose{
      .collective = ALLFOLD_COLLECTIVE_ALLTOALL_TRANSPOSE, .count = 480, .columns = 10};
  const auto norm = [](uint64_t form) {
    return Call{.collective = ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM, .columns = 512, .norm = form};
  };
  std::vector<std::pair<Call, Call>> pairs = {
      {{}, {.op = Op::kMax}},
      {{}, {.count = 2047}},
      {{}, {.type = Type::kFloat16}},
      {{}, {.count = 0}},
      {{}, kLarge},
      {{.count = 6000}, {.count = 6008}},
      {{.count = 6000}, kLarge},
      {kLarge, {.count = 900'000}},
      {kLarge, {.type = Type::kInt32, .count = 20'000}},
      {{}, {.collective = ALLFOLD_COLLECTIVE_BARRIER}},
      {{}, {.collective = ALLFOLD_COLLECTIVE_ALL_GATHER}},
      {{.collective = ALLFOLD_COLLECTIVE_BROADCAST},
       {.collective = ALLFOLD_COLLECTIVE_BROADCAST, .root = 1}},
      {{}, {.collective = ALLFOLD_COLLECTIVE_REDUCE}},
      {{.collective = ALLFOLD_COLLECTIVE_GATHER},
       {.collective = ALLFOLD_COLLECTIVE_GATHER, .root = 1}},
      {{.type = Type::kInt16, .op = Op::kAnd}, {.type = Type::kInt16}},
      {norm(0), norm(32)},
      {kTranspose, {.collective = kTranspose.collective, .count = 480, .columns = 20}}};
  if (rank.on_nccl()) pairs.resize(3);
  for (const auto& [usual, odd] : pairs) {
    Comm comm = rank.Join({{"workspace_size", "1M"},
                           {"one_shot_max_size", "8K"},
                           {"two_shot_max_size", "16K"},
                           {"nccl_check_calls", "true"}});
    Batch(comm, {usual}).Run();
    Batch batch(comm, {rank.is_last() ? odd : usual});
    batch.Load();
    Outcome outcome = batch.Issue();
    if (outcome.ok()) outcome = comm.Wait();
    MustFail(outcome, ALLFOLD_ERROR_CODE_MISMATCH);
    rank.Quietly([] {});
  }
}

SCENARIO(Failure, AMismatchNamesTheOddRankOrNone, .cpu = "t2 t4", .cuda = "t2 t4", .nccl = "p4") {
  for (const int odd : {0, rank.size() - 1}) {
    Comm comm = rank.Join({{"nccl_check_calls", "true"}});
    Batch batch(comm, {{.count = rank.index() == odd ? 9U : 8U}});
    batch.Load();
    // A kernel knows only the calls that have arrived, so the odd one comes last.
    rank.Barrier();
    if (rank.index() == odd) Sleep(0.1);
    Outcome outcome = batch.Issue();
    if (outcome.ok()) outcome = comm.Wait();
    MustFail(outcome, ALLFOLD_ERROR_CODE_MISMATCH, "(9 x bfloat16, sum)");
    Require(outcome.rank == (rank.size() > 2 ? odd : ALLFOLD_RANK_NONE), outcome.Describe());
    rank.Quietly([] {});
  }
}

SCENARIO(Failure, TypesAndShapesCountOnlyWhereBothRanksGiveThem, .cpu = "t2", .cuda = "t2",
         .nccl = "p2") {
  const auto shaped = [](allfold_dtype dtype, uint64_t rows) {
    const std::array<uint64_t, 2> shape = {rows, 32 / rows};
    return allfold_dtype_with_shape(dtype, shape.data(), shape.size());
  };
  const allfold_dtype shorts = allfold_dtype_opaque("<i2");
  const allfold_dtype floats = ALLFOLD_DTYPE_FLOAT32;
  const allfold_dtype bytes = ALLFOLD_DTYPE_UINT8;
  const auto memory = rank.Allocate(1024);
  const auto gather = [&](Comm& comm, allfold_dtype first, allfold_dtype second) {
    const allfold_dtype dtype = rank.is_last() ? second : first;
    const std::vector<Bytes> parts = GenerateAll(Type::kUint8, 128, {}, comm.Draw(), 2);
    std::memset(memory->mirror(), 0xa5, 384);
    std::ranges::copy(parts[rank.index()], memory->mirror());
    rank.stream().Copy(memory->data(), memory->mirror(), 384);
    Outcome outcome =
        allfold_comm_all_gather(comm.get(), memory->data(), 128 / allfold_dtype_get_size(dtype),
                                dtype, rank.stream().handle(), memory->data() + 128);
    rank.stream().Copy(memory->mirror(), memory->data(), 384);
    if (outcome.ok()) outcome = comm.Wait();
    for (int from = 0; from < 2 && outcome.ok(); ++from) {
      Require(std::memcmp(memory->mirror() + (128 * (from + 1)), parts[from].data(), 128) == 0,
              "each rank's bytes");
    }
    rank.Quietly([] {});
    return outcome;
  };
  using Pair = std::pair<allfold_dtype, allfold_dtype>;
  for (const auto& [first, second] : {Pair{shorts, allfold_dtype_opaque("<u2")},
                                      {shorts, floats},
                                      {shaped(floats, 4), shaped(floats, 8)},
                                      {shaped(bytes, 4), shaped(bytes, 8)}}) {
    Comm comm = rank.Join({{"nccl_check_calls", "true"}});
    Must(gather(comm, first, first));
    Must(gather(comm, first, bytes));
    Must(gather(comm, shaped(shorts, 2), shorts));
    Must(gather(comm, shaped(bytes, 2), shaped(floats, 4)));
    MustFail(gather(comm, first, second), ALLFOLD_ERROR_CODE_MISMATCH, "one type and shape");
    if (rank.on_nccl()) break;
  }
}

SCENARIO(Failure, AGroupFailsAlone, .cpu = "t3", .cuda = "t3") {
  Comm parent = rank.Join();
  allfold_comm* successor = nullptr;
  MustFail(allfold_comm_new_from_survivors(parent.get(), nullptr, &successor),
           ALLFOLD_ERROR_CODE_INVALID_STATE);
  Comm group = rank.Group(parent, {1, 2});
  if (rank.is_last()) allfold_comm_abort(group.get(), nullptr);
  if (group) MustBlame(group.AwaitFailure(), ALLFOLD_ERROR_CODE_ABORTED, 1);
  Batch(parent, {{}}).Run();
  rank.Barrier();
}

// Rank 0 waits in two groups for a peer that never comes. Freeing the first must not wait for the
// second, which would then end in a timeout and not in its abort.
SCENARIO(Freeing, TwoStalledGroupsAbortedInTurn, .cpu = "t2", .cuda = "t2 p2", .nccl = "p2") {
  Comm parent = rank.Join();
  Comm group = rank.Group(parent, {0, 1});
  std::array<Comm*, 2> comms = {&parent, &group};
  std::array<Batch, 2> batches = {Batch(parent, {{}}), Batch(group, {{}})};
  for (Batch& batch : batches) batch.Run();
  rank.Barrier();
  if (rank.index() == 0) {
    std::array<std::thread, 2> callers;
    for (int i = 0; i < 2; ++i) {
      callers.at(i) = std::thread([&, i] {
        Outcome outcome = batches.at(i).Issue(0, i);
        if (outcome.ok()) outcome = comms.at(i)->Wait(i);
        MustBlame(outcome, ALLFOLD_ERROR_CODE_ABORTED, 0);
      });
    }
    Sleep(0.1);
    for (int i = 0; i < 2; ++i) {
      Doing(Text("aborting and freeing communicator ", i));
      allfold_comm_abort(comms.at(i)->get(), nullptr);
      callers.at(i).join();
      comms.at(i)->Free();
    }
  }
  rank.Quietly([] {});
}

SCENARIO(Freeing, ACallOnTheStreamStillFinishes, .cuda = "t2 p2", .nccl = "p2") {
  Comm comm = rank.Join();
  Batch batch(comm, {{}});
  batch.Run();
  batch.Load();
  if (rank.index() == 0) {
    Must(batch.Issue());
    Doing("freeing");
    comm.Free();
  }
  rank.Barrier();
  if (rank.index() != 0) {
    Must(batch.Issue());
    Must(batch.Finish());
  }
  batch.Verify();
}

SCENARIO(Freeing, RankZeroLeavesFirst, .cpu = "t3 p4", .cuda = "t3 p2") {
  Comm comm = rank.Join();
  Batch batch(comm, Calls(5));
  batch.Load();
  Must(batch.Issue());
  if (rank.index() == 0) comm.Free();
  rank.Barrier();
  Sleep(0.1);  // For the news to arrive.
  if (comm) Must(comm.Wait());
  batch.Verify();
  rank.Barrier();
  // One call more than rank 0 made can never finish.
  if (comm) MustBlame(batch.Try(), ALLFOLD_ERROR_CODE_PEER_LOST, 0);
  rank.Quietly([] {});
}

SCENARIO(Freeing, WithALiveGraph, .nccl = "p2") {
  Comm comm = rank.Join();
  Batch batch(comm, {{}});
  const auto graph = batch.Capture();
  batch.Replay(*graph);
  const double start = Now();
  comm.Free();
  RequirePrompt(Now() - start);
}

// The scenarios from here on cost a process each.
SCENARIO(Freeing, ExitWithoutFreeing, .cpu = "p2", .cuda = "p2", .nccl = "p2") {
  Stall stall(rank);
  const Outcome outcome = stall.Without(1, [&] {
    rank.Go();
    std::exit(0);
  });
  MustBlame(outcome, ALLFOLD_ERROR_CODE_PEER_LOST, 1);
  Doing("waiting for rank 1 to exit");
  while (!rank.HasExited(1)) Sleep(0.01);
}

SCENARIO(Failure, LastRankKilled, .cpu = "p2 p4", .cuda = "p2") {
  Kill(rank, rank.size() - 1, {.count = 2'000'000});
}

SCENARIO(Failure, RankZeroKilled, .cpu = "p2 p4", .cuda = "p4", .nccl = "p4") { Kill(rank, 0, {}); }

SCENARIO(Failure, StoppedRankIsLeftOut, .cpu = "p4", .cuda = "p2") {
  const int victim = rank.size() / 2;
  Stall stall(rank, {}, true);
  const Outcome outcome = stall.Without(victim, [&] {
    rank.Go();
    std::raise(SIGSTOP);
  });
  MustBlame(outcome, ALLFOLD_ERROR_CODE_TIMEOUT, victim);
  stall.CarryOnWithout(victim);
}

}  // namespace
}  // namespace allfold::multirank
