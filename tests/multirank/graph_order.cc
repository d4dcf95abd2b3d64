// Calls in graphs that could overtake each other. All calls of a scenario have one signature, and
// one rank holds up the first, so a call that met the wrong one of a peer's would give wrong sums.
#include "tests/support/batch.h"

namespace allfold::multirank {
namespace {

// Longer than a time slice, where processes share a GPU.
void HoldUpLastRank(Rank& rank, const Stream& stream) {
  stream.Delay(rank.is_last() ? (rank.is_slow() ? 30'000 : 2000) : 0);
}

// Makes calls 0 and 1 side by side on two branches, and then call 2 after both.
void Fork(Rank& rank, const Batch& batch) {
  rank.stream(1).Follow(rank.stream());
  HoldUpLastRank(rank, rank.stream());
  Must(batch.Issue(0));
  Must(batch.Issue(1, 1));
  rank.stream().Follow(rank.stream(1));
  Must(batch.Issue(2));
}

SCENARIO(GraphOrder, TwoBranches, .cuda = "t2 t3 p2", .nccl = "p2") {
  rank.ForEachAlgorithm([&](Comm& comm) {
    Batch batch(comm, Calls(3));
    const auto graph = rank.Capture([&] { Fork(rank, batch); });
    for (int replay = 0; replay < 3; ++replay) batch.Replay(*graph);
  });
}

SCENARIO(GraphOrder, TwoBranchesWithoutTheOptionAndWithGraphMemory, .cuda = "p2") {
  for (const char* ordered : {"false", "true"}) {
    Comm comm = rank.Join({{"order_graphs", ordered}});
    Batch batch(comm, Calls(3));
    batch.Replay(
        *rank.Capture([&] { WithGraphMemory(rank.stream(), [&] { Fork(rank, batch); }); }));
  }
}

SCENARIO(GraphOrder, ReplaysAndEagerCallsOnTwoStreams, .cuda = "t2 t3 p2", .nccl = "p2") {
  rank.ForEachMode([&](Comm& comm) {
    Batch batch(comm, Calls(4));
    const auto slow = rank.Capture([&] {
      HoldUpLastRank(rank, rank.stream());
      Must(batch.Issue(0));
      HoldUpLastRank(rank, rank.stream());
      Must(batch.Issue(1));
      rank.stream().Delay(0);
    });
    const auto quick = rank.Capture([&] {
      Must(batch.Issue(2));
      Must(batch.Issue(3));
    });
    // Which of the two is eager, if any.
    for (const int eager : {-1, 0, 1}) {
      batch.Load();
      Must(comm.Wait());
      HoldUpLastRank(rank, rank.stream());
      for (const int turn : {0, 1}) {
        if (turn != eager) (turn == 0 ? slow : quick)->Launch(rank.stream(turn));
        for (int i = 0; i < 2 && turn == eager; ++i) Must(batch.Issue((2 * turn) + i, turn));
      }
      Must(comm.Wait(1));
      Must(batch.Finish());
    }
  });
}

SCENARIO(GraphOrder, TheFirstGraphFollowsAnUnfinishedEagerCall, .cuda = "p2") {
  Comm comm = rank.Join();
  Batch batch(comm, Calls(2));
  batch.Load();
  Must(comm.Wait());
  rank.stream().Delay(rank.is_last() ? 300'000 : 0);
  Must(batch.Issue(0));
  const Graph graph(rank.stream(1), [&] { Must(batch.Issue(1, 1)); }, CaptureMode::kGlobal);
  graph.Launch();
  Must(comm.Wait(1));
  Must(batch.Finish());
}

SCENARIO(GraphOrder, AGraphPairsWithEagerCallsAndWithOtherGraphs, .cuda = "t3 p2") {
  Comm comm = rank.Join();
  Batch batch(comm, Calls(2));
  const auto both = batch.Capture();
  const auto second = rank.Capture([&] { Must(batch.Issue(1)); });
  for (int round = 0; round < 3; ++round) {
    batch.Load();
    const int way = (rank.index() + round) % 3;
    way == 0 ? both->Launch() : Must(batch.Issue(0));
    if (way == 1) second->Launch();
    if (way == 2) Must(batch.Issue(1));
    Must(batch.Finish());
  }
}

SCENARIO(GraphOrder, TheBodyOfAConditionalNode, .cuda = "p2") {
  Comm comm = rank.Join();
  Batch batch(comm, Calls(4));
  batch.Replay(*rank.Capture([&] {
    Must(batch.Issue(0));
    CaptureConditionally(rank.stream(), rank.stream(1), [&] {
      Must(batch.Issue(1, 1));
      Must(batch.Issue(2, 1));
    });
    Must(batch.Issue(3));
  }));
}

// As the manual says to use them: each on its own stream, and in one order on all ranks.
SCENARIO(GraphOrder, TwoCommunicatorsOnTwoStreams, .cuda = "t2", .nccl = "p2") {
  Comm parent = rank.Join();
  Comm group = rank.Group(parent, {0, 1});
  Batch first(parent, Calls(4));
  Batch second(group, Calls(4));
  first.Load();
  second.Load();
  Must(parent.Wait());
  for (size_t i = 0; i < first.size(); ++i) {
    Must(first.Issue(i));
    if (rank.on_nccl()) rank.stream(1).Follow(rank.stream());
    Must(second.Issue(i, 1));
    if (rank.on_nccl()) rank.stream().Follow(rank.stream(1));
  }
  Must(group.Wait(1));
  Must(first.Finish());
  Must(second.Finish());
}

SCENARIO(Norm, OnAStreamWithTooFewMultiprocessorsForACluster, .cuda = "t1 p2") {
  const Stream narrow(rank.device(), 16);
  const Stream& stream = rank.index() == 0 ? narrow : rank.stream(1);
  Comm comm = rank.Join();
  Calls calls;
  for (const auto [rows, columns] :
       {std::array<uint64_t, 2>{1, 8192}, {3, 4099}, {2, 1024}, {40, 4096}}) {
    calls.push_back({.collective = ALLFOLD_COLLECTIVE_ALL_REDUCE_RMS_NORM,
                     .count = rows * columns,
                     .columns = columns,
                     .in_place = rows == 3});
  }
  Batch batch(comm, calls);
  const auto issue = [&] {
    for (size_t i = 0; i < batch.size(); ++i) Must(batch.Issue(i, stream));
  };
  const Graph graph(stream, issue, CaptureMode::kGlobal);
  for (const bool replay : {false, true}) {
    batch.Load();
    Must(comm.Wait());
    replay ? graph.Launch() : issue();
    stream.Drain();
    Must(batch.Finish());
  }
}

}  // namespace
}  // namespace allfold::multirank
