// Runs the GPU kernels' own code on the CPU, under random skew and delayed, torn stores.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "core/backends/cuda/simulated_ranks.h"

namespace allfold::cuda {
namespace {

constexpr std::array kAlgorithms = {Algorithm::kOneShot, Algorithm::kTwoShot, Algorithm::kChunked};

Shape Sum(uint64_t count, DType dtype = DType::kFloat32) {
  return {.collective = Collective::kAllReduce, .dtype = dtype, .count = count};
}

Shape Norm(uint64_t rows, uint64_t columns, DType dtype = DType::kFloat32) {
  return {.collective = Collective::kAllReduceRmsNorm,
          .dtype = dtype,
          .count = rows * columns,
          .columns = columns};
}

class EveryWorld : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Protocol, EveryWorld, testing::Values(1, 2, 3, 4, 7, 8));

// As if this many ranks shared a link to host memory, so that small calls are relayed in many
// steps.
constexpr uint32_t kCrowdedLink = 16;

void RunRandomCalls(int world, int calls, uint32_t ranks_per_host_link) {
  std::mt19937 random(world);
  const auto below = [&](uint32_t limit) { return static_cast<uint32_t>(random() % limit); };
  Ranks ranks({.world = world,
               .lane_bytes = 64 << 10,
               .first_epoch = ~uint32_t{5},
               .seed = 1,
               .ranks_per_host_link = ranks_per_host_link});
  const uint32_t least_bits = ranks_per_host_link != 0 ? 9 : 0;
  for (int call = 0; call < calls; ++call) {
    Shape shape = Sum(below(1U << (least_bits + below(13 - least_bits))),
                      kDTypes.at(below(kDTypes.size())).dtype);
    Options options = {.algorithm = kAlgorithms[below(3)],
                       .flavour = std::array{Flavour::kOrdinary, Flavour::kSpecial,
                                             Flavour::kCancelling, Flavour::kAllOnes}[below(4)],
                       .misaligned = below(2) * below(256),
                       .registered = below(2) == 0 ? 255 : below(256)};
    if (below(2) == 0)
      shape.collective =
          static_cast<Collective>(below((static_cast<size_t>(Collective::kAllToAll) + 1)));
    if (shape.collective == Collective::kAllReduceRmsNorm) continue;
    if (shape.traits().from_root || shape.traits().to_root)
      shape.root = static_cast<int>(below(world));
    if (shape.collective == Collective::kAllReduce) options.in_place = below(2) == 0;
    if (shape.collective == Collective::kAllReduce && below(2) == 0) {
      shape = Sum(shape.count / 8 * 8,
                  std::array{DType::kFloat16, DType::kBfloat16, DType::kFloat32}[below(3)]);
    } else if (shape.traits().reduces) {
      const auto ops = reference::OpsOf(static_cast<reference::Type>(shape.dtype));
      shape.op = static_cast<ReduceOp>(ops[below(ops.size())]);
    } else if (shape.collective == Collective::kAllToAllTranspose) {
      shape.columns = 1 + below(1U << below(9));
      shape.count = shape.columns * world * below(8);
    } else if (shape.collective == Collective::kBarrier) {
      shape = {};
    }
    ranks.Add(shape, options);
  }
  ranks.RunAndCheck();
}

TEST_P(EveryWorld, RandomCallsAcrossTheWrapAround) {
  RunRandomCalls(GetParam(), 600 / GetParam(), 0);
}

TEST_P(EveryWorld, RandomCallsInHostMemory) {
  RunRandomCalls(GetParam(), 200 / GetParam(), kCrowdedLink);
}

// Back to back, with pipelines of every short length, and then with pieces longer than a block.
TEST_P(EveryWorld, RelayedAllReduces) {
  const int world = GetParam();
  Ranks ranks(
      {.world = world, .lane_bytes = 64 << 10, .seed = 15, .ranks_per_host_link = kCrowdedLink});
  const uint64_t round = uint64_t{2} * 4 * gpu::RelayShards(world) *
                         gpu::RelaySlotVectors(ranks.gpus.ArgsOf(0).layout);
  for (const uint64_t rounds : {1, 1, 2, 1, 3, 4, 1, 5, 11, 2}) {
    ranks.Add(Sum(rounds * round - rounds % 3 * 2),
              {.algorithm = Algorithm::kChunked, .in_place = rounds % 2 != 0});
  }
  ranks.RunAndCheck();
  Ranks roomy({.world = world, .lane_bytes = 4 << 20, .seed = 16, .ranks_per_host_link = 1});
  roomy.Add(Sum(uint64_t{4} * (2 * 1100 + 7) * world),
            {.algorithm = Algorithm::kChunked, .misaligned = 2});
  roomy.RunAndCheck();
}

// The root reads nothing, so it is soon writing the next call's data while its peers read this
// one's.
TEST(Protocol, ARelayedCallLeavesTheLastOnesDataAlone) {
  Ranks ranks({.world = 4, .lane_bytes = 1 << 20, .seed = 18, .ranks_per_host_link = 32});
  for (int call = 0; call < 150; ++call) {
    ranks.Add({.collective = Collective::kBroadcast, .count = 8192}, {});
  }
  ranks.RunAndCheck();
}

TEST(Protocol, ARelayedCallFailsAsAnyOther) {
  for (const Collective collective :
       {Collective::kAllReduce, Collective::kReduceScatter, Collective::kAllGather}) {
    for (const gpu::Fault fault : {gpu::Fault::kTimeout, gpu::Fault::kMismatch}) {
      const bool absent = fault == gpu::Fault::kTimeout;
      Ranks ranks({.world = 3,
                   .lane_bytes = 64 << 10,
                   .timeout_ticks = absent ? 100U : 60'000U,
                   .seed = 17,
                   .ranks_per_host_link = kCrowdedLink});
      ranks.Add({.collective = collective, .dtype = DType::kFloat32, .count = 6000},
                {.algorithm = Algorithm::kChunked});
      ranks.Add(Sum(100), {});
      ranks.steps[1].erase(ranks.steps[1].begin(), ranks.steps[1].begin() + (absent ? 2 : 1));
      ranks.Run();
      for (const int rank : {0, 2}) {
        EXPECT_EQ(ranks.gpus.StatusOf(rank).fault, uint32_t(fault));
        EXPECT_TRUE(!absent || ranks.gpus.StatusOf(rank).peer == 1U);
        EXPECT_TRUE(ranks.AllPoisoned(rank));
      }
    }
  }
}

TEST_P(EveryWorld, PiecesLongerThanABlock) {
  const int world = GetParam();
  Ranks ranks({.world = world, .lane_bytes = 2 << 20, .seed = 2});
  const uint64_t count = uint64_t{4} * (2 * 1100 + 7);
  for (const Algorithm algorithm : kAlgorithms) {
    const uint64_t shards = algorithm == Algorithm::kOneShot ? 1 : world;
    ranks.Add(Sum(count * shards), {.algorithm = algorithm, .in_place = true, .misaligned = 2});
  }
  ranks.Add(Sum(count * world), {.algorithm = Algorithm::kChunked, .registered = 255});
  ranks.Add(Sum(count * world), {.algorithm = Algorithm::kTwoShot, .registered = 255});
  ranks.RunAndCheck();
  EXPECT_EQ(ranks.gpus.DirectCalls(0), 2U);
}

TEST_P(EveryWorld, RmsNorm) {
  const int world = GetParam();
  Ranks ranks({.world = world, .lane_bytes = 1 << 20, .seed = 3});
  uint64_t turn = 0;
  const auto add = [&](uint64_t rows, uint64_t width, Algorithm algorithm) {
    const uint64_t random = reference::Mix(++turn * world);
    ranks.Add(Norm(rows, width,
                   std::array{DType::kFloat16, DType::kBfloat16, DType::kFloat32}[random % 3]),
              {.algorithm = algorithm,
               .flavour = width < 100 ? Flavour::kSpecial : Flavour::kOrdinary,
               .in_place = (random & 8) != 0,
               .misaligned = 2,
               .form = turn % 4 == 0 ? 0 : random >> 8});
  };
  for (const Algorithm algorithm : {Algorithm::kOneShot, Algorithm::kTwoShot}) {
    for (const uint64_t width : {1, 37, 1032, 1440, 4096, 8200}) {
      // Many ranks are slow here, so they take only one of the two.
      const bool single = reference::Mix(turn + world) % 2 == 0;
      if (world <= 3 || single) add(1, width, algorithm);
      if (world <= 3 || !single) add(width < 2000 ? 5 : 2, width, algorithm);
    }
  }
  ranks.RunAndCheck();
  EXPECT_TRUE(std::ranges::none_of(ranks.launched, [&](const gpu::Plan& plan) {
    return world <= 4 && plan.variant.kernel == gpu::Kernel::kAddRmsNorm;
  }));
  for (const uint64_t width : {37, world <= 3 ? 8200 : 1032}) add(3, width, Algorithm::kChunked);
  ranks.RunAndCheck();
}

TEST(Protocol, EveryFormOfTheNormByEveryKernel) {
  Ranks ranks({.world = 2, .lane_bytes = 64 << 10, .seed = 15});
  for (uint64_t form = 0; form < reference::kNormForms; ++form) {
    for (const Algorithm algorithm : kAlgorithms) {
      const uint64_t rows = 1 + 2 * (form / 3 % 2);
      ranks.Add(Norm(rows, rows == 1 ? 1048 : 264, DType::kBfloat16),
                {.algorithm = algorithm, .in_place = form % 5 < 2, .misaligned = 2, .form = form});
    }
  }
  ranks.RunAndCheck();
}

TEST(Protocol, ALargeTwoShotNormGoesDirectWhereRanksShareAGpu) {
  Ranks ranks({.world = 3, .lane_bytes = 64 << 10, .seed = 17});
  for (const uint64_t rows : {4, 5}) {
    ranks.Add(Norm(rows, 256), {.algorithm = Algorithm::kTwoShot, .registered = 255, .form = 17});
  }
  ranks.RunAndCheck();
  EXPECT_EQ(ranks.launched.front().variant.kernel, gpu::Kernel::kTwoShotRmsNorm);
  EXPECT_EQ(ranks.gpus.DirectCalls(0), 1U);
}

TEST(Protocol, ANormOfManyRowsGivesEachWorkerTwoVectors) {
  Ranks ranks({.world = 2, .lane_bytes = 64 << 10, .seed = 18});
  uint64_t form = 0;
  for (const auto [width, workers] : {std::pair(8, 32U), {1032, 96U}, {4096, 256U}}) {
    ranks.Add(Norm(9, width, DType::kBfloat16), {.algorithm = Algorithm::kChunked, .form = form});
    ranks.RunAndCheck();
    EXPECT_EQ(ranks.launched.back().threads, gpu::kWarpSize + workers);
    form += 8;
  }
}

TEST(Protocol, AFailedNormPoisonsEveryOutput) {
  for (const Algorithm algorithm : kAlgorithms) {
    Ranks ranks({.world = 3, .lane_bytes = 64 << 10, .seed = 16});
    constexpr uint64_t kPerRow = 8;
    ranks.Add(Norm(1, 601), {.algorithm = algorithm, .form = kPerRow});
    ranks.Add(Norm(5, 64), {.algorithm = algorithm, .form = kPerRow});
    ranks.steps[1].front().call.shape.norm.offsets_weight = false;
    ranks.Run();
    for (int rank = 0; rank < 3; ++rank) {
      EXPECT_EQ(ranks.gpus.StatusOf(rank).fault, uint32_t(gpu::Fault::kMismatch));
      EXPECT_TRUE(ranks.AllPoisoned(rank));
    }
  }
}

TEST(Protocol, EitherStaleBufferKeepsAllStaged) {
  Ranks ranks({.world = 3, .lane_bytes = 64 << 10, .seed = 19});
  for (const uint64_t stale : {1, 2, 0}) {
    ranks.Add(Sum(3000), {.algorithm = Algorithm::kChunked, .registered = 255});
    ranks.steps[1].back().stale = stale;
  }
  ranks.RunAndCheck();
  for (int rank = 0; rank < 3; ++rank) EXPECT_EQ(ranks.gpus.DirectCalls(rank), 1U);
}

TEST(Protocol, OneUnregisteredRankKeepsAllStaged) {
  Ranks ranks({.world = 3, .lane_bytes = 64 << 10, .seed = 4});
  ranks.Add(Sum(30'000), {.algorithm = Algorithm::kChunked, .registered = 5});
  ranks.RunAndCheck();
  EXPECT_EQ(ranks.gpus.DirectCalls(0), 0U);
}

TEST(Protocol, AMissingRankIsNamedAndLaterCallsFailAtOnce) {
  for (const Algorithm algorithm : kAlgorithms) {
    Ranks ranks({.world = 3, .lane_bytes = 64 << 10, .timeout_ticks = 1000, .seed = 5});
    ranks.Add(Sum(300), {.algorithm = algorithm, .registered = 255});
    ranks.Add(Sum(3000), {.algorithm = algorithm});
    ranks.steps[1].clear();
    ranks.Run();
    for (const int rank : {0, 2}) {
      EXPECT_EQ(ranks.gpus.StatusOf(rank).fault, uint32_t(gpu::Fault::kTimeout));
      EXPECT_EQ(ranks.gpus.StatusOf(rank).peer, 1U);
      EXPECT_TRUE(ranks.AllPoisoned(rank));
    }
  }
}

TEST(Protocol, ALateRankLeavesTheBuffersOfOneThatGaveUpAlone) {
  Ranks ranks({.world = 2, .lane_bytes = 64 << 10, .timeout_ticks = 50, .seed = 9});
  ranks.Add(Sum(3000), {.algorithm = Algorithm::kChunked, .registered = 255});
  const std::vector<Step> late = std::exchange(ranks.steps[1], {});
  ranks.Run();
  const std::vector<Step> early = std::exchange(ranks.steps[0], {});
  ranks.steps[1] = late;
  ranks.Run();
  ranks.steps[0] = early;
  EXPECT_TRUE(ranks.AllPoisoned(0));
  EXPECT_TRUE(ranks.AllPoisoned(1));
}

TEST(Protocol, EveryRankSeesAMismatchBetweenAnyTwoAlgorithms) {
  for (const Algorithm mine : kAlgorithms) {
    for (const Algorithm theirs : kAlgorithms) {
      Ranks ranks({.world = 3, .lane_bytes = 64 << 10, .seed = 6});
      ranks.Add(Sum(2000), {.algorithm = mine, .registered = 255});
      ranks.Add(Sum(100), {.algorithm = theirs, .registered = 255});
      for (int rank = 0; rank < 3; ++rank) {
        ranks.steps[rank].erase(ranks.steps[rank].begin() + (rank == 1 ? 0 : 1));
      }
      ranks.Run();
      for (int rank = 0; rank < 3; ++rank) {
        const gpu::Status& status = ranks.gpus.StatusOf(rank);
        EXPECT_EQ(status.fault, uint32_t(gpu::Fault::kMismatch));
        const Error error = MismatchError(rank, SignaturesIn(status, ranks.gpus.ArgsOf(rank)));
        EXPECT_TRUE(error.rank() == 1 || error.rank() == kNoRank) << error.what();
        for (const char* call : {"rank 1 called all_reduce(100 x", "all_reduce(2000 x"}) {
          EXPECT_NE(std::string(error.what()).find(call), std::string::npos) << error.what();
        }
        EXPECT_TRUE(ranks.AllPoisoned(rank));
      }
    }
  }
}

TEST(Protocol, ARankWithoutClustersNormalisesBesideThoseWithThem) {
  for (const int world : {2, 3}) {
    Ranks ranks({.world = world, .lane_bytes = 64 << 10, .seed = 10});
    ranks.without_clusters = 2;
    for (const auto& [columns, algorithm] : {std::pair(4096, Algorithm::kOneShot),
                                             {1999, Algorithm::kOneShot},
                                             {4096, Algorithm::kTwoShot},
                                             {1999, Algorithm::kTwoShot}}) {
      ranks.Add(Norm(1, columns, DType::kBfloat16),
                {.algorithm = algorithm, .in_place = columns % 2 == 0, .form = 2});
      gpu::Args args = ranks.gpus.ArgsOf(1);
      args.layout.push_only_bytes = UINT64_MAX;
      int launches = 0;
      ForEachLaunch(
          ranks.steps[1].back().call, algorithm, args, [](const gpu::Plan&) { return false; },
          [&](const gpu::Plan& plan, const gpu::Args&) { launches += plan.cluster == 1 ? 1 : 0; });
      ASSERT_EQ(launches, 2);
    }
    ranks.RunAndCheck();
  }
}

TEST(Protocol, BytesMatchAnyTypeButTypesAndShapesMustAgree) {
  const Shape floats = {
      .collective = Collective::kAllGather, .dtype = DType::kFloat32, .count = 90, .dimensions = 7};
  Ranks ranks({.world = 2, .lane_bytes = 64 << 10, .seed = 11});
  ranks.Add(floats, {});
  ranks.steps[1].back().call.shape = {.collective = floats.collective, .count = 360};
  ranks.RunAndCheck();
  ranks.Add(floats, {});
  ranks.steps[1].back().call.shape.dimensions = 8;
  ranks.Run();
  EXPECT_EQ(ranks.gpus.StatusOf(0).fault, uint32_t(gpu::Fault::kMismatch));
  EXPECT_TRUE(ranks.AllPoisoned(0));
}

TEST(Protocol, ADeferredTimeoutWaitsForTheHost) {
  Ranks ranks({.world = 2, .lane_bytes = 64 << 10, .timeout_ticks = 5, .seed = 12});
  ranks.Add({}, {});
  ranks.steps[1].clear();
  gpu::Status& status = ranks.gpus.StatusOf(0);
  status.deferred = 1;
  std::jthread running([&] { ranks.Run(); });
  for (int asked = 0; asked < 3;
       asked += static_cast<int>(std::atomic_ref(status.overdue[0]).exchange(0))) {
    ASSERT_EQ(std::atomic_ref(status.fault).load(), 0U);
    std::this_thread::yield();
  }
  std::atomic_ref(status.deferred).store(0);
  running.join();
  EXPECT_EQ(status.fault, uint32_t(gpu::Fault::kTimeout));
}

TEST(Protocol, EveryByteSurvivesAtEveryPlaceOfAWord) {
  Ranks ranks({.world = 2, .lane_bytes = 64 << 10, .seed = 13});
  for (const DType dtype : {DType::kFloat8E4M3, DType::kFloat8E5M2, DType::kBool}) {
    for (const Flavour flavour : {Flavour::kPatterns, Flavour::kAmongOnes}) {
      ranks.Add(Sum(16384, dtype), {.algorithm = Algorithm::kTwoShot, .flavour = flavour});
    }
  }
  ranks.RunAndCheck();
}

TEST(Protocol, TheRootOfALargeBroadcastSendsItLessThanTwice) {
  Ranks ranks({.world = 8, .lane_bytes = 64 << 10, .seed = 14});
  constexpr uint64_t kBytes = 50'001;
  ranks.Add({.collective = Collective::kBroadcast, .root = 3, .count = kBytes},
            {.algorithm = Algorithm::kTwoShot, .misaligned = 9});
  uint64_t sent = 0;
  ForEachLaunch(
      ranks.steps[3].back().call, Algorithm::kTwoShot, ranks.gpus.ArgsOf(3),
      [](const gpu::Plan&) { return true; },
      [&](const gpu::Plan&, const gpu::Args& args) { sent += 7 * args.bytes; });
  EXPECT_LT(sent, 2 * kBytes);
  ranks.RunAndCheck();
}

TEST(Protocol, AbortReleasesAWaitingKernel) {
  Ranks ranks({.world = 2, .lane_bytes = 64 << 10, .seed = 7});
  ranks.Add({.collective = Collective::kAllGather, .dtype = DType::kFloat32, .count = 9}, {});
  ranks.steps[1].clear();
  ranks.gpus.StatusOf(0).abort = 1;
  ranks.Run();
  EXPECT_EQ(ranks.gpus.StatusOf(0).fault, 0U);
  EXPECT_TRUE(ranks.AllPoisoned(0));
}

TEST(Protocol, AClosedLaneKeepsOffTheWorkspace) {
  Ranks ranks({.world = 2, .lane_bytes = 64 << 10, .seed = 8});
  for (const Algorithm algorithm : kAlgorithms) ranks.Add(Sum(5000), {.algorithm = algorithm});
  for (const Algorithm algorithm : kAlgorithms) ranks.Add(Norm(2, 32), {.algorithm = algorithm});
  ranks.gpus.CloseAndUnmap();
  ranks.Run();
  EXPECT_EQ(ranks.gpus.StatusOf(0).closed_replays, 1U);
  EXPECT_TRUE(ranks.AllPoisoned(0));
}

}  // namespace
}  // namespace allfold::cuda
