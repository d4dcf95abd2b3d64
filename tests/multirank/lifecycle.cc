// Groups, shutdown and restart, and what is left behind.
#include <thread>

#include "tests/support/batch.h"
#include "tests/support/usage.h"

namespace allfold::multirank {
namespace {

// Does nothing on a rank that is no member.
void Exercise(Comm& comm, Where where = Where::current()) {
  if (comm) Batch(comm, {{}, {.count = 300'000}}).Run(where);
}

// A collective change of state that allocates or frees.
void Change(const Comm& comm, allfold_error* (*change)(allfold_comm*),
            Where where = Where::current()) {
  Doing(Text("line ", where.line()));
  comm.owner().Quietly([&] { Must(change(comm.get()), where); });
}

SCENARIO(Groups, OverlapNestAndOutliveTheirParent, .cpu = "t4 p4", .cuda = "t4 p4 m4") {
  Comm parent = rank.Join();
  Comm low = rank.Group(parent, {2, 0, 1});
  Comm high = rank.Group(parent, {3, 1, 2}, {{"algorithm", "two_shot"}, {"workspace_size", "1M"}});
  Comm nested = rank.Group(high, {0, 2});
  Comm alone = rank.Group(parent, {3});
  const int index = rank.index();
  Require(low.rank() == (index < 3 ? index : ALLFOLD_RANK_NONE) && high.rank() == index - 1 &&
              nested.rank() == (index % 2 == 1 ? index / 2 : ALLFOLD_RANK_NONE) &&
              alone.size() == (index == 3 ? 1 : 0),
          "each member at its place in the sorted list, and no group for the others");
  if (nested) {
    const auto translate = [](const Comm& from, int member, const Comm& to) {
      int32_t result = 99;
      Must(allfold_comm_translate_rank(from.get(), member, to.get(), &result));
      return result;
    };
    Require(high.ParentRanks() == std::vector{1, 2, 3} && nested.ParentRanks() == std::vector{0, 2},
            "the members' numbers in the parent");
    Require(translate(nested, 1, parent) == 3 && translate(parent, 3, nested) == 1 &&
                translate(parent, 2, nested) == ALLFOLD_RANK_NONE,
            "ranks to translate over two levels");
    Require(!low || (translate(low, 2, high) == 1 && translate(low, 0, high) == ALLFOLD_RANK_NONE),
            "ranks to translate between siblings");
    const auto algorithm = [](const Comm& comm) {
      return comm.RouteOf(ALLFOLD_COLLECTIVE_ALL_REDUCE, 8, ALLFOLD_DTYPE_INT8).algorithm;
    };
    Require(algorithm(parent) == ALLFOLD_ALGORITHM_ONE_SHOT &&
                algorithm(nested) == ALLFOLD_ALGORITHM_TWO_SHOT,
            "a group to have its own options, and to pass them on");
  }
  for (Comm* comm : {&parent, &low, &high, &nested, &alone}) Exercise(*comm);
  rank.Quietly([&] {
    parent.Free();
    high.Free();
  });
  for (Comm* comm : {&low, &nested, &alone}) Exercise(*comm);
  rank.Barrier();
}

// The ranks start the two groups' calls in opposite orders.
SCENARIO(Groups, RunAtTheSameTime, .cpu = "t2 p2", .cuda = "t2 p2") {
  Comm parent = rank.Join();
  Comm first = rank.Group(parent, {0, 1});
  Comm second = rank.Group(parent, {0, 1});
  Batch one(first, Calls(10));
  Batch other(second, Calls(10, {.type = Type::kInt32, .count = 777}));
  one.Load();
  other.Load();
  Must(first.Wait());
  std::thread helper([&] {
    if (rank.is_last()) Sleep(0.01);
    for (size_t i = 0; i < other.size(); ++i) Must(other.Issue(i, 1));
  });
  if (!rank.is_last()) Sleep(0.01);
  Must(one.Issue());
  helper.join();
  Must(second.Wait(1));
  Must(one.Finish());
  Must(other.Finish());
  rank.Barrier();
}

SCENARIO(Groups, WrongListsLeaveTheParentUsable, .cpu = "t3 p2", .cuda = "t3") {
  Comm parent = rank.Join();
  const auto refused = [&](const std::vector<int32_t>& members, allfold_error_code code,
                           const char* words) {
    allfold_comm* group = nullptr;
    MustFail(allfold_comm_new_group(parent.get(), members.data(), members.size(), nullptr, &group),
             code, words);
    Require(group == nullptr, "no group");
  };
  refused({}, ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, "empty");
  refused({1, 0, 1}, ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, "repeated");
  refused({0, rank.size()}, ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, "");
  refused({rank.is_last() ? -1 : 0}, ALLFOLD_ERROR_CODE_INVALID_ARGUMENT, "-1");
  refused({rank.is_last() ? 1 : 0}, ALLFOLD_ERROR_CODE_MISMATCH, "list");
  Exercise(parent);
}

SCENARIO(Restart, CallsAndGraphsWorkAgain, .cpu = "t1 t3 p2", .cuda = "t1 t3 p2") {
  Comm comm = rank.Join({{"one_shot_max_size", "8K"}, {"two_shot_max_size", "16K"}});
  Batch batch(comm, {{.count = 64},
                     {.count = 8000},
                     {.count = 40'000},
                     {.collective = ALLFOLD_COLLECTIVE_ALL_GATHER},
                     {.collective = ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM, .columns = 512}});
  Must(allfold_comm_begin_capture_scope(comm.get()));
  const auto graph = batch.Capture();
  Change(comm, allfold_comm_end_capture_scope);
  Change(comm, allfold_comm_restart);
  for (int round = 0; round < 2; ++round) {
    batch.Replay(*graph);
    Change(comm, allfold_comm_shutdown);
    Change(comm, allfold_comm_shutdown);
    Require(allfold_comm_is_shut_down(comm.get()), "a shutdown to show");
    MustFail(batch.Issue(), ALLFOLD_ERROR_CODE_INVALID_STATE, "shut down");
    if (rank.on_gpu()) {
      batch.Load();
      graph->Launch();
      MustFail(comm.Wait(), ALLFOLD_ERROR_CODE_INVALID_STATE, "replayed");
      batch.VerifyNotANumber();
    }
    // Takes the place of the old workspace, so that the new one has another address.
    const auto squatter = rank.Allocate(size_t{32} << 20);
    Change(comm, allfold_comm_restart);
    Require(!allfold_comm_is_shut_down(comm.get()), "a restart to show");
    batch.Replay(*graph);
    batch.Run();
  }
}

// The first call is still waiting for the last rank when the others shut down.
SCENARIO(Restart, ShutdownFinishesCallsAndReturnsTheMemory, .cpu = "t2 p2", .cuda = "t2 p2",
         .nccl = "p2") {
  const auto in_use = [&] {
    Usage usage;
    rank.Quietly([&] { usage = Usage::Measure(rank.on_gpu()); });
    if (rank.on_ucx()) return UnforkedBytes();
    return rank.on_gpu() ? usage.gpu_bytes : usage.shared_bytes;
  };
  // A process's first communicator loads code, and keeps a little memory for good.
  Comm first = rank.Join();
  Batch batch(first, {{}});
  batch.Run();
  batch.Load();
  if (rank.is_last()) Sleep(0.05);
  Must(batch.Issue());
  Must(allfold_comm_shutdown(first.get()));
  batch.Verify();
  Change(first, allfold_comm_restart);
  Exercise(first);
  Change(first, allfold_comm_shutdown);
  Sleep(0.2);  // Earlier scenarios' memory is released in the background.

  const int64_t before = in_use();
  Comm comm = rank.Join({{"workspace_memory", "device"}});  // Pinned memory shows in no count.
  Exercise(comm);
  const int64_t allocated = in_use() - before;
  Change(comm, allfold_comm_shutdown);
  const int64_t kept = in_use() - before;
  Require(allocated > 0 && kept * 20 <= allocated,
          Text("95% of the memory back, but ", kept, " of ", allocated, " bytes are kept"));
}

SCENARIO(Restart, AllGroupsInOneCall, .cpu = "t3 p4", .cuda = "t3") {
  Comm parent = rank.Join();
  Comm low = rank.Group(parent, {0, 1});
  Comm high = rank.Group(parent, {1, 2});
  Comm ends = rank.Group(parent, {0, 2});
  Comm nested = rank.Group(high, {1});
  for (const bool down : {true, true, false, false}) {
    Change(parent, down ? allfold_comm_shutdown_groups : allfold_comm_restart_groups);
    for (Comm* group : {&low, &high, &ends, &nested}) {
      Require(!*group || allfold_comm_is_shut_down(group->get()) == down, "each group to follow");
      if (!down) Exercise(*group);
    }
    Exercise(parent);
  }
  rank.Barrier();
}

void RequireFlatOver(int rounds, Rank& rank, const std::function<void()>& round) {
  Usage before;
  for (int i = -3; i < rounds; ++i) {
    if (i == 0) rank.Quietly([&] { before = Usage::Measure(rank.on_gpu()); });
    round();
  }
  rank.Quietly([&] { RequireFlat(before); });
}

void CreateAndFree(int rounds, Rank& rank) {
  RequireFlatOver(rounds, rank, [&] {
    Comm comm = rank.Join({{"workspace_size", "1M"}});
    Batch(comm, {{.count = 64}}).Run();
  });
}

void ShutDownAndRestart(int rounds, Rank& rank) {
  Comm comm = rank.Join({{"workspace_size", "1M"}});
  RequireFlatOver(rounds, rank, [&] {
    Change(comm, allfold_comm_shutdown);
    Change(comm, allfold_comm_restart);
    Batch(comm, {{.count = 64}}).Run();
  });
}

// Each in a new workspace, straight after the last was freed.
// Rounds take the algorithms in turn.
SCENARIO(Joining, TheFirstCallWorks, .cuda = "t8",
         .gpu_rounds = NumberFromEnvironment("MULTIRANK_FIRST_CALLS", 3)) {
  constexpr std::array kAlgorithms = {"one_shot", "two_shot", "chunked"};
  Comm comm = rank.Join({{"algorithm", kAlgorithms.at(rank.round() % 3)}});
  Batch(comm, {{.count = 1024}, {.count = 100'000}}).Run();
}

SCENARIO(Leaks, CreateAndFree, .cpu = "t2", .cuda = "p2", .nccl = "p2") {
  CreateAndFree(rank.on_nccl() ? 3 : 20, rank);
}
SCENARIO(Leaks, ShutDownAndRestart, .cpu = "t2", .cuda = "p2") { ShutDownAndRestart(20, rank); }
SCENARIO(Long, ThousandCreations, .cpu = "p2", .cuda = "t2") { CreateAndFree(1000, rank); }
SCENARIO(Long, ThousandRestarts, .cpu = "p2", .cuda = "t2") { ShutDownAndRestart(1000, rank); }

}  // namespace
}  // namespace allfold::multirank
