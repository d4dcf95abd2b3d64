#include "core/routing/routing.h"

#include <gtest/gtest.h>

#include <array>
#include <string>
#include <vector>

#include "core/call/signature.h"

namespace allfold {
namespace {

constexpr uint64_t kMiB = 1 << 20;

std::string RouteOf(const Shape& shape, const Settings& settings, const Situation& situation) {
  const Route route = ChooseRoute(shape, settings, situation);
  return std::string(BackendName(static_cast<int>(route.backend))) + " " +
         AlgorithmName(static_cast<int>(route.algorithm));
}

// The rules of docs/routing.md for switch points of 100, 1,000 and 10,000 bytes. Empty where
// there is no route.
std::string Documented(const Shape& shape, const Settings& settings, const Situation& at) {
  const std::string name = CollectiveName(shape.collective);
  const uint64_t bytes =
      shape.count * (name.ends_with("gather") || name.ends_with("scatter") || name == "alltoall"
                         ? at.world_size
                         : 1);
  const bool in_host_memory = at.on_gpu && !at.native_works && at.world_size > 1;
  const bool native = at.one_machine && (at.native_works || in_host_memory) &&
                      at.world_size <= (at.on_gpu ? 8 : 64) &&
                      settings.backend != BackendChoice::kNccl;
  const bool nccl = at.on_gpu && at.nccl_works && settings.backend != BackendChoice::kNative;
  if (nccl && (!native || (bytes > 10000 && !settings.deterministic && at.world_size > 1))) {
    return settings.deterministic && name.find("reduce") != std::string::npos ? "nccl ordered"
                                                                              : "nccl delegated";
  }
  if (!native && !at.on_gpu && settings.backend == BackendChoice::kAuto) {
    const bool all = name.starts_with("all_reduce");
    if (all && settings.algorithm && settings.algorithm != Algorithm::kTwoLevel)
      return std::string("ucx ") + AlgorithmName(static_cast<int>(*settings.algorithm));
    const bool rooted = (name == "reduce" || name == "broadcast") && at.world_size > 2;
    return (all || rooted) && bytes > 100 ? "ucx two_shot" : "ucx one_shot";
  }
  if (!native) return "";
  const std::string backend = at.on_gpu ? "cuda " : "host ";
  if (name == (at.on_gpu ? "broadcast" : "reduce") && at.world_size > 2 && bytes > 100 &&
      !in_host_memory)
    return backend + "two_shot";
  if (!name.starts_with("all_reduce")) return backend + "one_shot";
  if (settings.algorithm) return backend + AlgorithmName(static_cast<int>(*settings.algorithm));
  if (bytes <= 100) return backend + "one_shot";
  return backend + (bytes <= 1000 || !at.on_gpu ? "two_shot" : "chunked");
}

void CompareEveryCall(const Settings& settings, const Situation& situation) {
  const bool served = NativeObstacle(settings, situation) == nullptr ||
                      UsesNccl(settings, situation) || Uses(BackendKind::kUcx, settings, situation);
  bool takes_nccl = false;
  for (int collective = 0; collective < 11; ++collective) {
    for (const uint64_t count : {0, 100, 101, 1000, 1001, 5000, 5001, 10000, 10001}) {
      const Shape shape = {.collective = static_cast<Collective>(collective), .count = count};
      const std::string expected = Documented(shape, settings, situation);
      ASSERT_EQ(served ? RouteOf(shape, settings, situation) : "", expected)
          << Describe(Sign(shape));
      takes_nccl |= expected.starts_with("nccl");
    }
  }
  ASSERT_EQ(UsesNccl(settings, situation), takes_nccl);
}

TEST(Routing, TheWholeTable) {
  Settings settings;
  settings.one_shot_max_size = 100;
  settings.two_shot_max_size = 1000;
  settings.native_max_size = 10000;
  for (const int world_size : {1, 2, 8, 9, 64, 65}) {
    for (int row = 0; row < 64 * 3 * 4; ++row) {
      const auto bit = [&](int index) { return (row >> index & 1) != 0; };
      settings.deterministic = bit(5);
      const int algorithm = row >> 6 & 3;
      settings.algorithm =
          algorithm < 3 ? std::optional(static_cast<Algorithm>(algorithm)) : std::nullopt;
      settings.backend = static_cast<BackendChoice>(row >> 8);
      ASSERT_NO_FATAL_FAILURE(
          CompareEveryCall(settings, {world_size, bit(0), bit(1), bit(2), bit(3), bit(4)}))
          << world_size << " ranks, row " << row;
    }
  }
}

TEST(Routing, NcclOnlyMovesWhatItCannotReduce) {
  for (const auto& [dtype, op] : {std::pair(DType::kInt32, ReduceOp::kXor),
                                  {DType::kInt16, ReduceOp::kSum},
                                  {DType::kBool, ReduceOp::kMax},
                                  {DType::kFloat8E4M3, ReduceOp::kSum}}) {
    const Shape shape = {Collective::kAllReduce, dtype, op, 0, 64 * kMiB};
    EXPECT_EQ(RouteOf(shape, {}, {.world_size = 2, .on_gpu = true, .one_machine = false}),
              "nccl ordered");
    EXPECT_EQ(RouteOf(shape, {}, {.world_size = 2, .on_gpu = true}), "cuda chunked");
    EXPECT_EQ(RouteOf({Collective::kGather, dtype, {}, 0, 64 * kMiB}, {},
                      {.world_size = 2, .on_gpu = true}),
              "nccl delegated");
  }
}

// A letter for each GPU rank names its machine.
Situation Across(const std::string& placement) {
  Topology topology;
  for (const char machine : placement) {
    topology.ranks.push_back({.machine = {static_cast<uint8_t>(machine)}});
  }
  return Summarize(topology, true);
}

TEST(Routing, TwoLevelsAreTheDefaultOnlyWhereTheModelSaysSo) {
  // The table of docs/routing.md, in KiB, for machines of 2, 4 and 8 ranks.
  const std::vector<std::pair<int, std::array<uint64_t, 3>>> table = {
      {2, {0, 0, 1024}},    {3, {0, 0, 256}},    {4, {128, 512, 1024}}, {8, {128, 256, 512}},
      {16, {64, 128, 256}}, {32, {16, 32, 128}}, {64, {0, 0, 0}}};
  for (const auto& [machines, limits] : table) {
    for (size_t column = 0; column < limits.size(); ++column) {
      std::string placement;
      for (int rank = 0; rank < machines << (column + 1); ++rank) {
        placement += static_cast<char>(rank % machines);
      }
      SCOPED_TRACE(std::to_string(machines) + " machines, column " + std::to_string(column));
      const Situation situation = Across(placement);
      const uint64_t limit = limits[column] << 10;
      EXPECT_EQ(UsesTwoLevels({}, situation), limit != 0);
      EXPECT_EQ(RouteOf({.collective = Collective::kAllReduce, .count = limit}, {}, situation),
                limit != 0 ? "nccl two_level" : "nccl delegated");
      EXPECT_EQ(RouteOf({.collective = Collective::kAllReduce, .count = limit + 1}, {}, situation),
                "nccl delegated");
    }
  }
  Situation shared = Across("aaaaaaaabbbbbbbb");
  Settings only_nccl;
  only_nccl.backend = BackendChoice::kNccl;
  EXPECT_FALSE(UsesTwoLevels(only_nccl, shared));
  shared.shared_gpu = true;
  EXPECT_FALSE(UsesTwoLevels({}, shared));
  EXPECT_FALSE(UsesTwoLevels({}, Across("aaaaaaaabbbbbbb")));
}

TEST(Routing, TwoLevelsCanBeForcedWhereTheyCanServe) {
  Settings settings;
  settings.algorithm = Algorithm::kTwoLevel;
  const auto route = [&](const Situation& situation, Collective collective = Collective::kAllReduce,
                         DType dtype = DType::kFloat32, ReduceOp op = ReduceOp::kSum) {
    return RouteOf({collective, dtype, op, 0, 256}, settings, situation);
  };
  const Situation uneven = Across("abacaba");
  EXPECT_EQ(route(uneven), "nccl two_level");
  EXPECT_EQ(route(uneven, Collective::kAllReduceRmsNorm), "nccl two_level");
  for (const Collective other :
       {Collective::kReduce, Collective::kReduceScatter, Collective::kAllGather}) {
    EXPECT_EQ(route(uneven, other), "nccl delegated");
  }
  EXPECT_EQ(route(uneven, Collective::kAllReduce, DType::kInt32, ReduceOp::kAvg), "nccl delegated");
  EXPECT_EQ(route(uneven, Collective::kAllReduce, DType::kFloat8E4M3), "nccl ordered");
  EXPECT_EQ(route(Across("aaaa")), "cuda one_shot");
  for (const char* placement : {"abcd", "aaaaaaaaab", "aaaaaaaaa"}) {
    EXPECT_EQ(route(Across(placement)), "nccl delegated") << placement;
  }
  for (bool Situation::* flag : {&Situation::native_works, &Situation::peer_access_disabled}) {
    Situation broken = uneven;
    broken.*flag = !(broken.*flag);
    EXPECT_EQ(route(broken), "nccl delegated");
  }
  settings.deterministic = true;
  EXPECT_EQ(route(uneven), "nccl ordered");

  settings = {};
  settings.two_level_min_size = settings.two_level_max_size = 1024;
  EXPECT_EQ(route(uneven), "nccl two_level");
  EXPECT_EQ(route(uneven, Collective::kAllReduce, DType::kFloat16), "nccl delegated");
  EXPECT_EQ(route(uneven, Collective::kAllReduce, DType::kFloat64), "nccl delegated");
  settings.two_level_min_size = 1025;
  EXPECT_FALSE(UsesTwoLevels(settings, uneven));
}

TEST(Routing, DefaultsSendOnlyLargeCallsOnSeparateGpusToNccl) {
  for (int world_size = 2; world_size <= 8; ++world_size) {
    const auto route = [&](uint64_t bytes, bool shared_gpu) {
      return RouteOf(
          {.collective = Collective::kAllReduce, .dtype = DType::kFloat32, .count = bytes / 4}, {},
          {.world_size = world_size, .on_gpu = true, .shared_gpu = shared_gpu});
    };
    EXPECT_EQ(route(8192, false), "cuda one_shot");
    EXPECT_TRUE(route(8 * kMiB, false).starts_with("cuda"));
    EXPECT_EQ(route(8 * kMiB + 4, false), "nccl delegated");
    EXPECT_EQ(route(1024 * kMiB, true), "cuda chunked");
  }
}

TEST(Routing, HostMemoryStandsInForPeerAccess) {
  const auto way = [](WorkspaceMemory memory, const Situation& situation) {
    Settings settings;
    settings.workspace_memory = memory;
    const Route route = ChooseRoute({.collective = Collective::kAllReduce}, settings, situation);
    if (route.backend == BackendKind::kNccl) return std::string("nccl, as ") + route.reason;
    return DescribePath(settings, situation);
  };
  using enum WorkspaceMemory;
  Situation at = {.world_size = 4, .on_gpu = true};
  EXPECT_EQ(way(kAuto, at), "by peer access over NVLink");
  EXPECT_EQ(way(kHost, at), "through host memory, as the option workspace_memory is host");
  at.nvlink = false;
  EXPECT_EQ(way(kAuto, at), "by peer access over PCIe");
  at.native_works = false;
  EXPECT_EQ(way(kAuto, at), "through host memory, as the GPUs have no working peer access");
  EXPECT_EQ(way(kDevice, at), "nccl, as the GPUs have no working peer access");
  at.host_memory_works = false;
  EXPECT_EQ(way(kAuto, at),
            "nccl, as the GPUs have no working peer access, and cannot share host memory");
  at.native_works = true;
  EXPECT_EQ(way(kHost, at), "nccl, as the GPUs cannot share host memory");
}

// The largest sizes, in KiB, that take one-shot, that take either mailbox kernel, and that stay
// native.
std::array<uint64_t, 3> Limits(const Settings& settings, const Situation& situation) {
  std::array<uint64_t, 3> limits{};
  for (uint64_t kib = 1; kib <= 10'000; ++kib) {
    const Route route = ChooseRoute({.collective = Collective::kAllReduce, .count = kib << 10},
                                    settings, situation);
    if (route.algorithm <= Algorithm::kOneShot) limits[0] = kib;
    if (route.algorithm <= Algorithm::kTwoShot) limits[1] = kib;
    if (route.backend == BackendKind::kCuda) limits[2] = kib;
  }
  return limits;
}

TEST(Routing, SwitchPointsFollowTheLink) {
  using Row = std::array<uint64_t, 3>;
  Settings host;
  host.workspace_memory = WorkspaceMemory::kHost;
  const auto on_pcie = [](int world_size, int generation = 4, int width = 16) {
    return Situation{.world_size = world_size,
                     .on_gpu = true,
                     .nvlink = false,
                     .pcie_speed = PcieSpeed(generation, width)};
  };
  // The tables of docs/routing.md.
  EXPECT_EQ(Limits({}, {.world_size = 4, .on_gpu = true}), (Row{384, 4096, 8192}));
  EXPECT_EQ(Limits({}, on_pcie(2)), (Row{4096, 4096, 8192}));
  EXPECT_EQ(Limits({}, on_pcie(4)), (Row{28, 495, 495}));
  EXPECT_EQ(Limits({}, on_pcie(8)), (Row{8, 985, 985}));
  EXPECT_EQ(Limits(host, on_pcie(2)), (Row{86, 86, 8192}));
  EXPECT_EQ(Limits(host, on_pcie(4)), (Row{14, 114, 8192}));
  EXPECT_EQ(Limits(host, on_pcie(8)), (Row{4, 98, 8192}));
  EXPECT_EQ(Limits(host, on_pcie(4, 5, 8)), Limits(host, on_pcie(4, 0, 0)));
  EXPECT_EQ(Limits(host, on_pcie(4, 5))[0], 28U);
  Situation shared = on_pcie(4, 5);
  shared.shared_gpu = true;
  shared.ranks_per_gpu = 4;
  EXPECT_EQ(Limits(host, shared), (Row{7, 86, 10'000}));

  Situation machines = Across("aaaaaaaabbbbbbbb");
  EXPECT_TRUE(UsesTwoLevels({}, machines));
  machines.nvlink = false;
  EXPECT_FALSE(UsesTwoLevels({}, machines));
}

}  // namespace
}  // namespace allfold
