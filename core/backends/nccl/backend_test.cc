// The back end over a real control plane, with NCCL and CUDA faked on the host.
#include "core/backends/nccl/backend.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <latch>
#include <string>
#include <thread>
#include <vector>

#include "core/backends/host/backend.h"
#include "core/backends/nccl/library.h"
#include "core/backends/nccl/testing/fake_cuda.h"
#include "core/backends/neighbours.h"
#include "core/base/parse.h"
#include "core/base/test_errors.h"
#include "core/bootstrap/test_ranks.h"
#include "core/call/message.h"
#include "tests/support/reference.h"

namespace allfold::nccl {
namespace {

using bootstrap::RunTestRanks;
using bootstrap::TestRank;
using reference::Bytes;
using reference::Flavour;
using std::chrono::milliseconds;

constexpr const char* kFakeNccl = "core/backends/nccl/testing/libfake_nccl.so";
constexpr auto kFloat = reference::Type::kFloat32;
constexpr Shape kSum = {.collective = Collective::kAllReduce, .dtype = DType::kFloat32, .count = 4};

template <typename Function>
Function* FakeNccl(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen(kFakeNccl, RTLD_NOW), name));
}
int Comms() { return FakeNccl<int()>("FakeNcclComms")(); }
void SetFault(const char* where, int rank) {
  FakeNccl<void(const char*, int)>("FakeNcclSetFault")(where, rank);
}

bool Eventually(const std::function<bool()>& condition) {
  for (int i = 0; i < 3000 && !condition(); ++i) std::this_thread::sleep_for(milliseconds(10));
  return condition();
}

void ExpectError(ErrorCode code, int rank, const std::string& text,
                 const std::function<void()>& action) {
  try {
    action();
    ADD_FAILURE() << "no error, instead of: " << text;
  } catch (const Error& error) {
    EXPECT_TRUE(error.code() == code && error.rank() == rank &&
                std::string(error.what()).find(text) != std::string::npos)
        << error.what() << "\ninstead of: " << text;
  }
}

struct Rank {
  explicit Rank(TestRank& ranks, std::shared_ptr<Neighbours> neighbours = nullptr)
      : health(ranks.health),
        backend(MakeBackend({settings, topology, *ranks.channel, health, std::move(neighbours)})) {
    settings.workspace_size = 64 << 10;  // Below the real minimum, for speed.
    settings.nccl_library = kFakeNccl;
    settings.timeout = std::chrono::seconds(60);
  }

  // Runs a call out of place, at odd addresses, or in place at `own` bytes into the larger buffer.
  Bytes Run(const Shape& shape, Algorithm algorithm, const Bytes& input, size_t output_bytes,
            bool in_place = false, size_t own = 0) const {
    Bytes memory(input.size() + output_bytes + 8, 0xAB);
    uint8_t* from = memory.data() + 4;
    uint8_t* to = in_place ? from + own : from + input.size();
    std::ranges::copy(input, from);
    backend->Run({.shape = shape, .input = from, .output = to}, algorithm);
    EXPECT_EQ(memory.back(), 0xAB);
    return {to, to + output_bytes};
  }

  // A call that must fail, as Run throws or later, and leave NaN.
  void ExpectFailure(ErrorCode code, int rank, const std::string& text, Shape shape = kSum,
                     Algorithm algorithm = Algorithm::kDelegated) const {
    Bytes data(shape.count * sizeof(float));
    ExpectError(code, rank, text, [&] {
      backend->Run({.shape = shape, .input = data.data(), .output = data.data()}, algorithm);
      health.Check();
    });
    EXPECT_EQ(data, Bytes(data.size(), 0xFF));
  }

  void Transfer(Bytes& data, DType dtype, int peer, bool outgoing) const {
    const Shape shape = {.collective = Collective::kSendReceive,
                         .dtype = dtype,
                         .count = data.size() / SizeOf(dtype)};
    const Message message = MakeMessage(shape, data.data(), peer, outgoing, peer + 1);
    backend->Run({.shape = {Collective::kSendReceive}, .messages = {&message, 1}},
                 Algorithm::kDelegated);
    health.Check();
  }

  void Capture() const { backend->Run({.shape = {}, .captured = true}, Algorithm::kDelegated); }

  Settings settings;
  Topology topology;
  Health& health;
  std::unique_ptr<Backend> backend;
};

class NcclBackend : public ::testing::Test {
  void TearDown() override {
    for (const char* where : {"connect", "init", "reduce", "async"}) SetFault(where, -1);
    EXPECT_TRUE(Eventually([] { return Comms() == 0 && fake::LiveCudaObjects() == 0; }));
  }
};

Bytes Slice(const Bytes& bytes, size_t offset, size_t size) {
  return {bytes.data() + offset, bytes.data() + offset + size};
}

void CheckReductions(int world, size_t count, Algorithm algorithm) {
  const bool ordered = algorithm == Algorithm::kOrdered;
  const auto inputs = reference::GenerateAll(
      kFloat, count, ordered ? Flavour::kCancelling : Flavour::kExact, count, world);
  const Bytes sum = reference::Reduce(inputs, kFloat, reference::Op::kSum);
  const size_t part = count / world * sizeof(float);
  RunTestRanks(world, [&](TestRank& test) {
    Rank rank(test);
    rank.settings.deterministic = ordered;
    rank.backend->Start();
    for (const bool in_place : {false, true}) {
      Shape shape = kSum;
      shape.count = count;
      EXPECT_TRUE(rank.Run(shape, algorithm, inputs[test.rank], sum.size(), in_place) == sum);
      shape = {Collective::kReduceScatter, DType::kFloat32, ReduceOp::kSum, 0, count / world};
      EXPECT_TRUE(rank.Run(shape, algorithm, inputs[test.rank], part, in_place, test.rank * part) ==
                  Slice(sum, test.rank * part, part));
      shape = {Collective::kReduce, DType::kFloat32, ReduceOp::kSum, world - 1, count};
      const Bytes own = test.rank == shape.root ? sum : Bytes();
      EXPECT_TRUE(rank.Run(shape, algorithm, inputs[test.rank], own.size(), in_place) == own);
    }
  });
}

TEST_F(NcclBackend, ReducesInRankOrderAcrossChunks) {
  CheckReductions(1, 17001, Algorithm::kOrdered);
  CheckReductions(3, 2, Algorithm::kOrdered);
  CheckReductions(3, 16386, Algorithm::kOrdered);  // A full chunk, then a gathered one.
  CheckReductions(5, 20627, Algorithm::kOrdered);  // A full chunk, then uneven shards.
}

TEST_F(NcclBackend, DelegatesReductions) { CheckReductions(4, 1003, Algorithm::kDelegated); }

TEST_F(NcclBackend, SendsPartsToAndFromARoot) {
  const auto inputs = reference::GenerateAll(reference::Type::kUint8, 30, {}, 8, 3);
  RunTestRanks(3, [&](TestRank& test) {
    Rank rank(test);
    rank.backend->Start();
    const auto run = [&](Collective collective, size_t output_bytes, bool in_place = false) {
      return rank.Run({.collective = collective, .root = 1, .count = 10}, Algorithm::kDelegated,
                      inputs[test.rank], output_bytes, in_place, 10);
    };
    const auto parts = [&](size_t offset) {
      Bytes all;
      for (const Bytes& input : inputs) std::copy_n(&input[offset], 10, std::back_inserter(all));
      return all;
    };
    const size_t own = size_t{10} * test.rank;
    EXPECT_EQ(run(Collective::kAllToAll, 30), parts(own));
    EXPECT_EQ(run(Collective::kGather, 30), test.rank == 1 ? parts(0) : Bytes(30, 0xAB));
    for (const bool in_place : {false, true})
      EXPECT_EQ(run(Collective::kScatter, 10, in_place), Slice(inputs[1], own, 10));
  });
}

TEST_F(NcclBackend, MovesDataAndNormalises) {
  static constexpr int kWorld = 3;
  const auto inputs = reference::GenerateAll(kFloat, 33000, Flavour::kOrdinary, 7, kWorld);
  RunTestRanks(kWorld, [&](TestRank& test) {
    Rank rank(test);
    rank.backend->Start();
    const Bytes& own = inputs[test.rank];
    // Rows for each rank: one, one tile, several tiles, a last lone row, and longer than a slot.
    for (const auto& [rows, row] :
         {std::pair<size_t, size_t>{1, 7}, {5, 3}, {700, 61}, {3, 9000}, {2, 21841}}) {
      Bytes expected;
      for (size_t i = 0; i < rows * kWorld; ++i) {
        const Bytes piece = Slice(inputs[i % kWorld], (test.rank * rows + i / kWorld) * row, row);
        expected.insert(expected.end(), piece.begin(), piece.end());
      }
      const size_t bytes = expected.size();
      EXPECT_TRUE(
          rank.Run({.collective = Collective::kAllToAllTranspose, .count = bytes, .columns = row},
                   Algorithm::kDelegated, Slice(own, 0, bytes), bytes) == expected)
          << rows << " rows of " << row;
    }

    const Shape broadcast = {Collective::kBroadcast, DType::kFloat32, ReduceOp::kSum, 2, 5};
    EXPECT_EQ(rank.Run(broadcast, Algorithm::kDelegated, test.rank == 2 ? own : Bytes(), 20),
              Slice(inputs[2], 0, 20));
    const Shape gather = {Collective::kAllGather, DType::kFloat32, ReduceOp::kSum, 0, 5};
    const Bytes gathered = rank.Run(gather, Algorithm::kDelegated, own, 60);
    std::vector<Bytes> heads;
    for (size_t peer = 0; peer < kWorld; ++peer) {
      EXPECT_EQ(Slice(gathered, peer * 20, 20), Slice(inputs[peer], 0, 20));
      heads.push_back(Slice(inputs[peer], 0, 120));
    }

    Bytes data = heads[test.rank];
    Bytes residual = Slice(own, 400, 120);
    const Bytes weight = Slice(own, 800, 40);
    const reference::Normed expected = reference::AddRmsNorm(
        reference::Reduce(heads, kFloat, reference::Op::kSum), residual, weight, kFloat, 0.5F);
    rank.backend->Run({{Collective::kAllReduceRmsNorm, DType::kFloat32, ReduceOp::kSum, 0, 30, 10},
                       data.data(),
                       data.data(),
                       {residual.data(), weight.data(), residual.data(), 0.5F}},
                      Algorithm::kOrdered);
    EXPECT_EQ(data, expected.output);
    EXPECT_EQ(residual, expected.residual);
  });
}

// The CPU's collectives among a machine's ranks. A placement has a letter for each rank's machine.
class HostNeighbours final : public Neighbours {
 public:
  HostNeighbours(TestRank& test, const std::string& placement) {
    for (char machine = 'a'; placement.find(machine) != std::string::npos; ++machine) {
      std::vector<int> members;
      for (int rank = 0; rank < test.size; ++rank) {
        if (placement[rank] == machine) members.push_back(rank);
      }
      const bool own = machine == placement[test.rank];
      Health unused;
      auto channel = test.channel->Split(
          members,
          {.health = own ? &health_ : &unused, .timeout = bootstrap::kPatience, .interrupted = {}});
      if (own) channel_ = std::move(channel);
    }
    topology_.ranks.resize(channel_->size());
    backend_ = host::MakeBackend({settings_, topology_, *channel_, health_});
    backend_->Start();
  }

  void Enqueue(const Call& step, const Signature& /*whole*/) override {
    try {
      backend_->Run(step, Algorithm::kOneShot);
    } catch (const Error&) {
      if (!aborted_) throw;  // A kernel would just return.
    }
  }

  void Abort() override {
    aborted_ = true;
    health_.Fail({ErrorCode::kAborted, "aborted"});
  }

 private:
  Settings settings_;
  Topology topology_;
  Health health_;
  std::atomic<bool> aborted_ = false;
  std::unique_ptr<bootstrap::Channel> channel_;
  std::unique_ptr<Backend> backend_;
};

void RunPlaced(const std::string& placement, const std::function<void(Rank&, int)>& body) {
  RunTestRanks(static_cast<int>(placement.size()), [&](TestRank& test) {
    Rank rank(test, std::make_shared<HostNeighbours>(test, placement));
    for (const char machine : placement) {
      rank.topology.ranks.push_back({.machine = {static_cast<uint8_t>(machine)}});
    }
    body(rank, test.rank);
    if (!test.health.failed()) test.channel->Barrier("the end");
  });
}

// The order is each machine's ranks, then the machines, which the inputs' sums depend on.
void CheckTwoLevels(const std::string& placement, uint64_t workspace,
                    const std::vector<size_t>& counts) {
  const auto inputs = reference::GenerateAll(kFloat, counts.back(), Flavour::kCancelling, 3,
                                             static_cast<int>(placement.size()));
  std::vector<std::vector<Bytes>> machines(std::ranges::max(placement) - 'a' + 1);
  for (size_t rank = 0; rank < placement.size(); ++rank) {
    machines[placement[rank] - 'a'].push_back(inputs[rank]);
  }
  std::vector<Bytes> partials(machines.size());
  for (size_t i = 0; i < machines.size(); ++i) {
    partials[i] = reference::Reduce(machines[i], kFloat, reference::Op::kSum);
  }
  const Bytes sum = reference::Reduce(partials, kFloat, reference::Op::kSum);
  RunPlaced(placement, [&](Rank& rank, int index) {
    rank.settings.workspace_size = workspace;
    rank.settings.deterministic = true;  // Only to shorten the warm-up.
    rank.backend->Start();
    for (const size_t count : counts) {
      Shape shape = kSum;
      shape.count = count;
      const size_t bytes = count * sizeof(float);
      for (const bool in_place : {false, true}) {
        EXPECT_TRUE(rank.Run(shape, Algorithm::kTwoLevel, Slice(inputs[index], 0, bytes), bytes,
                             in_place) == Slice(sum, 0, bytes))
            << placement << ", " << count << " elements";
      }
    }
  });
}

TEST_F(NcclBackend, ReducesInTwoLevelsOnAnyMachines) {
  for (const char* placement : {"abab", "abaa", "aabab", "abacaba"}) {
    CheckTwoLevels(placement, 4 << 10, {0, 1, 7, 48, 479, 480, 481, 2003});
  }
}

TEST_F(NcclBackend, DividesALargeReductionAmongManyMachines) {
  CheckTwoLevels("abcdeaab", 1200 << 10, {62'003});  // A divided chunk, then one that is not.
  CheckTwoLevels("aabbccddee", 1200 << 10, {110'007});
}

TEST_F(NcclBackend, ReleasesBothLevelsAndNamesTheLateRank) {
  RunPlaced("aabb", [](Rank& rank, int index) {
    if (index == 0) rank.settings.timeout = std::chrono::seconds(2);
    rank.backend->Start();
    if (index == 3) {
      EXPECT_TRUE(Eventually([&] { return rank.health.failed(); }));
      std::this_thread::sleep_for(milliseconds(300));  // Its leaving must not be what frees rank 2.
    } else {
      Shape shape = kSum;
      shape.count = 67;
      rank.ExpectFailure(ErrorCode::kTimeout, 3, "rank 3 did not arrive", shape,
                         Algorithm::kTwoLevel);
    }
  });
}

TEST_F(NcclBackend, NamesTheLateRank) {
  RunTestRanks(3, [&](TestRank& test) {
    Rank rank(test);
    if (test.rank == 2) rank.settings.timeout = std::chrono::seconds(2);
    rank.backend->Start();
    if (test.rank == 1) {
      EXPECT_TRUE(Eventually([&] { return test.health.failed(); }));
    } else {
      rank.ExpectFailure(ErrorCode::kTimeout, 1, "rank 1 did not arrive");
    }
  });
}

TEST_F(NcclBackend, CatchesAMismatchWhenAsked) {
  RunTestRanks(2, [&](TestRank& test) {
    Rank rank(test);
    rank.settings.nccl_check_calls = true;
    rank.backend->Start();
    rank.Run(kSum, Algorithm::kDelegated, Bytes(16), 16);
    test.channel->Barrier("the matching call");
    Shape shape = kSum;
    shape.count += test.rank;
    Bytes data(20);
    EXPECT_THROW(rank.backend->Run({shape, data.data(), data.data()}, Algorithm::kDelegated),
                 Error);
    EXPECT_EQ(test.health.Fail({ErrorCode::kInternal, ""}).code(), ErrorCode::kMismatch);
    EXPECT_EQ(data[0], 0xFF);
  });
}

TEST_F(NcclBackend, ReportsNcclsOwnTextAndReleasesThePeer) {
  for (const std::string where : {"reduce", "async"}) {
    std::latch started(2);
    RunTestRanks(2, [&](TestRank& test) {
      Rank rank(test);
      rank.backend->Start();
      started.arrive_and_wait();
      SetFault(where.c_str(), 1);
      if (where == "async" && test.rank == 0) {
        EXPECT_TRUE(Eventually([&] { return test.health.failed(); }));
      } else {
        rank.ExpectFailure(ErrorCode::kNccl, kNoRank,
                           "on rank 1: a remote error; NCCL says: the cable is cut");
      }
    });
    SetFault(where.c_str(), -1);
  }
}

TEST_F(NcclBackend, NamesARankThatLeftWhenNcclRefusesTheNextCall) {
  std::latch left(1);
  RunTestRanks(2, [&](TestRank& test) {
    Rank rank(test);
    rank.backend->Start();
    test.channel->Barrier("started");
    if (test.rank == 0) {
      rank.backend.reset();
      test.channel.reset();
      return left.count_down();
    }
    left.wait();
    SetFault("reduce", 1);
    rank.ExpectFailure(ErrorCode::kPeerLost, 0, "rank 0");
  });
}

TEST_F(NcclBackend, ChecksAMessageBetweenItsTwoRanksAlone) {
  const Bytes sent = reference::Generate(kFloat, 5, Flavour::kOrdinary, 1);
  RunTestRanks(3, [&](TestRank& test) {
    Rank rank(test);
    rank.settings.nccl_check_calls = true;
    rank.settings.timeout = std::chrono::seconds(2);
    rank.backend->Start();
    Bytes data = test.rank == 0 ? sent : Bytes(sent.size(), 0xAB);
    if (test.rank == 0) {
      rank.Transfer(data, DType::kFloat32, 2, true);
      (void)Throws(ErrorCode::kMismatch, "", [&] { rank.Transfer(data, DType::kInt32, 2, true); });
    } else if (test.rank == 2) {
      rank.Transfer(data, DType::kFloat32, 0, false);
      EXPECT_EQ(data, sent);
      ExpectError(ErrorCode::kMismatch, kNoRank,
                  "rank 0 sent 5 x int32 while rank 2 expected 5 x float32",
                  [&] { rank.Transfer(data, DType::kFloat32, 0, false); });
      EXPECT_EQ(data, Bytes(sent.size(), 0xFF));
    }
    EXPECT_TRUE(Eventually([&] { return test.health.failed(); }));
  });
}

TEST_F(NcclBackend, AChainOfReceiversBlamesItsEndAndCountsTheWait) {
  RunTestRanks(3, [&](TestRank& test) {
    Rank rank(test);
    rank.settings.timeout = milliseconds(test.rank == 2 ? 800 : 900);
    rank.backend->Start();
    Bytes data(4);
    if (test.rank == 0) {
      EXPECT_TRUE(Eventually([&] { return test.health.failed(); }));
      return;
    }
    ExpectError(ErrorCode::kTimeout, 0, "rank 0 did not arrive",
                [&] { rank.Transfer(data, DType::kFloat32, test.rank - 1, false); });
    EXPECT_GT(rank.backend->WaitTime(test.rank - 1).count(), 0);
    EXPECT_EQ(rank.backend->WaitTime(test.rank == 1 ? 2 : 0).count(), 0);
  });
}

TEST_F(NcclBackend, GivesUpAStuckStart) {
  SetFault("connect", 1);
  RunTestRanks(2, [&](TestRank& test) {
    Rank rank(test);
    rank.settings.timeout = milliseconds(test.rank == 0 ? 200 : 60000);
    EXPECT_TRUE(Throws(ErrorCode::kTimeout, "timeout", [&] { rank.backend->Start(); }));
    test.channel->Barrier("still healthy");
  });
  RunTestRanks(2, [&](TestRank& test) {
    Rank rank(test);
    if (test.rank == 0) rank.settings.interrupted = [] { return true; };
    ExpectError(ErrorCode::kAborted, 0, "interrupted", [&] { rank.backend->Start(); });
  });
}

TEST_F(NcclBackend, AStartThatFailsOnOneRankEndsOnAllAndMayBeTriedAgain) {
  SetFault("init", 2);
  RunTestRanks(3, [&](TestRank& test) {
    Rank rank(test);
    rank.settings.timeout = std::chrono::hours(1);
    ExpectError(ErrorCode::kNccl, 2, "ncclCommInitRank failed on rank 2",
                [&] { rank.backend->Start(); });
    SetFault("init", -1);
    rank.backend->Start();
    EXPECT_EQ(rank.Run(kSum, Algorithm::kDelegated, Bytes(16), 16), Bytes(16));
  });
}

TEST_F(NcclBackend, TurnsOffTheRegistrationThatCannotBeAborted) {
  const auto value = [] { return ReadVariable("NCCL_GRAPH_REGISTER"); };
  const std::string path = ReadVariable("PATH");
  setenv("NCCL_GRAPH_REGISTER", "", 1);
  KeepCapturesAbortable(22707);
  EXPECT_EQ(value(), "");
  RunTestRanks(2, [](TestRank& test) { Rank(test).backend->Start(); });
  EXPECT_EQ(value(), "0");
  EXPECT_EQ(ReadVariable("PATH"), path);
  setenv("NCCL_GRAPH_REGISTER", "1", 1);
  KeepCapturesAbortable(23007);
  EXPECT_EQ(value(), "1");
}

TEST_F(NcclBackend, StopsOnlyWithoutGraphsAndRestarts) {
  RunTestRanks(2, [&](TestRank& test) {
    Rank rank(test);
    rank.backend->Start();
    rank.Capture();
    if (test.rank == 0) fake::DestroyGraph();
    ExpectError(ErrorCode::kInvalidState, 1, "graph", [&] { rank.backend->Stop(); });
    fake::DestroyGraph();
    rank.backend->Stop();
    test.channel->Barrier("stopped");
    EXPECT_EQ(Comms() + fake::LiveCudaObjects(), 0);
    test.channel->Barrier("counted");
    rank.backend->Start();
    EXPECT_EQ(rank.Run(kSum, Algorithm::kDelegated, Bytes(16), 16), Bytes(16));
  });
}

TEST_F(NcclBackend, AGraphKeepsAFreedBackEndsMemory) {
  for (const bool failed : {false, true}) {
    RunTestRanks(1, [&](TestRank& test) {
      Rank rank(test);
      rank.backend->Start();
      rank.Capture();
      const int live = fake::LiveCudaObjects();
      if (failed) test.health.Fail({ErrorCode::kAborted, "aborted"});
      rank.backend.reset();
      std::this_thread::sleep_for(milliseconds(250));
      EXPECT_EQ(Comms(), 1);
      EXPECT_EQ(fake::LiveCudaObjects(), live);
      fake::DestroyGraph();
    });
    ASSERT_TRUE(Eventually([] { return fake::LiveCudaObjects() == 0; }));
  }
}

}  // namespace
}  // namespace allfold::nccl
