#include "core/backends/set.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "core/base/test_errors.h"
#include "core/bootstrap/test_ranks.h"

namespace allfold {
namespace {

constexpr uint64_t kMiB = 1 << 20;

// Two GPU ranks, with stand-ins for the back ends and for NCCL's library.
struct Site {
  BackendChoice backend = BackendChoice::kAuto;
  uint8_t second_machine = 0;
  uint8_t second_gpu = 1;
  uint8_t second_nccl_host = second_machine;
  int second_nccl = 22803;
  bool peer_access = true;
  bool host_memory = true;
  bool second_has_memory = true;
  bool nccl_starts = true;
  int second_disables_peer_access = 0;
  bool second_gpu_is_visible = true;
  WorkspaceMemory workspace_memory = WorkspaceMemory::kAuto;
  device::Link second_link = {.nvlink = true};
};

class FakeBackend : public Backend {
 public:
  FakeBackend(BackendKind kind, const Site& site, const BackendContext& context)
      : kind_(kind), site_(site), channel_(context.channel), in_host_memory_(context.host_memory) {}

  void Start() override {
    if (channel_.rank() == 1 && !site_.second_has_memory)
      throw Error(ErrorCode::kOutOfMemory, "full");
    channel_.Barrier("starting");
    if (kind_ == BackendKind::kCuda && !(in_host_memory_ ? site_.host_memory : site_.peer_access))
      throw Error(ErrorCode::kUnsupported, in_host_memory_ ? "no node" : "no link");
    if (kind_ == BackendKind::kNccl && !site_.nccl_starts)
      throw Error(ErrorCode::kNccl, "no interface");
  }
  void Stop() override {}
  void Run(const Call&, Algorithm) override {}
  std::string name() const {
    return in_host_memory_ ? "relay" : BackendName(static_cast<int>(kind_));
  }

 private:
  BackendKind kind_;
  const Site& site_;
  bootstrap::Channel& channel_;
  bool in_host_memory_;
};

// The back ends of a small and of a large all-reduce.
std::string StartAt(const Site& site, bootstrap::TestRank& self, Situation* found = nullptr) {
  Settings settings;
  settings.device = 0;
  settings.backend = site.backend;
  settings.workspace_memory = site.workspace_memory;
  settings.native_max_size = kMiB;
  Topology topology = {.ranks = {{},
                                 {.machine = {site.second_machine},
                                  .gpu = {site.second_gpu},
                                  .nccl_host = {site.second_nccl_host},
                                  .peer_access_disabled = site.second_disables_peer_access}}};
  const Providers providers = {
      [&](BackendKind kind, const BackendContext& context) {
        return std::make_unique<FakeBackend>(kind, site, context);
      },
      [&](const std::string&) {
        return nccl::Library{.version = self.rank == 1 ? site.second_nccl : 22803,
                             .path = "",
                             .problem = "install it"};
      },
      [&] {
        return std::vector<Identity>{{},
                                     {site.second_gpu_is_visible ? site.second_gpu : uint8_t{0}}};
      },
      nullptr,
      [&](const Identity& gpu, const std::vector<Identity>& peers) {
        EXPECT_EQ(gpu, topology.ranks[self.rank].gpu);
        EXPECT_EQ(peers, std::vector{topology.ranks[1 - self.rank].gpu});
        return self.rank == 1 ? site.second_link : device::Link{true, 5, 16};
      }};
  const StartedBackends started =
      StartBackends({settings, topology, *self.channel, self.health}, topology, providers);
  if (found != nullptr) *found = started.situation;
  std::string names;
  for (const uint64_t count : {kMiB, kMiB + 1}) {
    const Route route = ChooseRoute({.collective = Collective::kAllReduce, .count = count},
                                    settings, started.situation);
    names += static_cast<FakeBackend&>(started.Of(route.backend)).name();
    names += ";";
  }
  return names;
}

void ExpectBackends(const Site& site, const char* expected) {
  bootstrap::RunTestRanks(
      2, [&](bootstrap::TestRank& self) { EXPECT_EQ(StartAt(site, self), expected); });
}

void ExpectFailure(const Site& site, const char* text, ErrorCode code = ErrorCode::kUnsupported) {
  bootstrap::RunTestRanks(2, [&](bootstrap::TestRank& self) {
    EXPECT_TRUE(Throws(code, text, [&] { StartAt(site, self); })) << text;
  });
}

TEST(Startup, StartsWhatRoutingCanChoose) {
  ExpectBackends({}, "cuda;nccl;");
  ExpectBackends({.backend = BackendChoice::kNative}, "cuda;cuda;");
  ExpectBackends({.backend = BackendChoice::kNccl}, "nccl;nccl;");
  ExpectBackends({.second_machine = 1, .second_gpu = 0}, "nccl;nccl;");
  ExpectBackends({.second_gpu = 0, .second_nccl_host = 1}, "cuda;nccl;");
}

TEST(Startup, HostMemoryComesAfterPeerAccessAndBeforeNccl) {
  using enum WorkspaceMemory;
  ExpectBackends({.peer_access = false}, "relay;nccl;");
  ExpectBackends({.backend = BackendChoice::kNative, .peer_access = false}, "relay;relay;");
  ExpectBackends({.backend = BackendChoice::kNccl, .workspace_memory = kHost}, "nccl;nccl;");
  ExpectBackends({.peer_access = false, .host_memory = false}, "nccl;nccl;");
  ExpectBackends({.peer_access = false, .workspace_memory = kDevice}, "nccl;nccl;");
  ExpectBackends({.workspace_memory = kHost}, "relay;nccl;");
  ExpectBackends({.host_memory = false, .workspace_memory = kHost}, "nccl;nccl;");
}

TEST(Startup, AllRanksGoByTheWorstLink) {
  bootstrap::RunTestRanks(2, [](bootstrap::TestRank& self) {
    Situation found;
    StartAt({.second_link = {true, 5, 16}}, self, &found);
    EXPECT_TRUE(found.nvlink);
    EXPECT_EQ(found.pcie_speed, PcieSpeed(5, 16));
    StartAt({.second_link = {false, 3, 4}}, self, &found);
    EXPECT_FALSE(found.nvlink);
    EXPECT_EQ(found.pcie_speed, PcieSpeed(3, 4));
  });
}

TEST(Startup, LargeCallsStayNativeWhereNcclCannotServe) {
  ExpectBackends({.second_nccl = 0}, "cuda;cuda;");
  ExpectBackends({.second_nccl = 22705}, "cuda;cuda;");
  ExpectBackends({.second_gpu = 0}, "cuda;cuda;");
  ExpectBackends({.nccl_starts = false}, "cuda;cuda;");
}

TEST(Startup, DisabledPeerAccessIsTheLastResort) {
  Site site = {.second_disables_peer_access = 1};
  ExpectBackends(site, "relay;nccl;");
  site.host_memory = false;
  ExpectBackends(site, "nccl;nccl;");
  site.nccl_starts = false;
  ExpectBackends(site, "cuda;cuda;");
  site = {.backend = BackendChoice::kNative, .second_disables_peer_access = 1};
  ExpectBackends(site, "relay;relay;");
  site.workspace_memory = WorkspaceMemory::kDevice;
  ExpectBackends(site, "cuda;cuda;");
}

TEST(Startup, AHiddenGpuIsTriedAndNamedIfThatFails) {
  ExpectBackends({.second_gpu_is_visible = false}, "cuda;nccl;");
  ExpectBackends({.peer_access = false, .second_gpu_is_visible = false}, "relay;nccl;");
  ExpectFailure({.second_nccl = 0,
                 .peer_access = false,
                 .host_memory = false,
                 .second_gpu_is_visible = false},
                "the GPU of rank 1 is hidden from its peers, as by srun --gpus-per-task");
}

// The algorithm of an all-reduce on two machines, and the back ends in the order of stopping.
std::string StartTwoLevelsAt(const Site& site, bool forced, bootstrap::TestRank& self) {
  Settings settings;
  settings.device = 0;
  if (forced) settings.algorithm = Algorithm::kTwoLevel;
  Topology topology = {.ranks = {{}, {.gpu = {1}}, {.machine = {1}, .gpu = {2}}}};
  Providers providers;
  providers.make_backend = [&](BackendKind kind, const BackendContext& context) {
    return std::make_unique<FakeBackend>(kind, site, context);
  };
  providers.find_nccl = [](const std::string&) {
    return nccl::Library{.version = 22803, .path = "", .problem = ""};
  };
  providers.make_lower_level = [&](const BackendContext& context) {
    return LowerLevel{providers.make_backend(BackendKind::kCuda, context), nullptr};
  };
  const StartedBackends started =
      StartBackends({settings, topology, *self.channel, self.health}, topology, providers);
  const Route route =
      ChooseRoute({.collective = Collective::kAllReduce}, settings, started.situation);
  std::string names = AlgorithmName(static_cast<int>(route.algorithm));
  started.ForEach([&](Backend& backend) {
    names.append(" ").append(static_cast<FakeBackend&>(backend).name());
  });
  return names;
}

TEST(Startup, TheLowerLevelStartsOnlyIfItIsChosenAndWorks) {
  bootstrap::RunTestRanks(3, [](bootstrap::TestRank& self) {
    EXPECT_EQ(StartTwoLevelsAt({}, true, self), "two_level nccl cuda");
    EXPECT_EQ(StartTwoLevelsAt({}, false, self), "delegated nccl");
    EXPECT_EQ(StartTwoLevelsAt({.peer_access = false}, true, self), "delegated nccl");
    EXPECT_TRUE(Throws(ErrorCode::kNccl, "no interface",
                       [&] { StartTwoLevelsAt({.nccl_starts = false}, true, self); }));
  });
  // Apart, as this failure would reach a rank that is still in an earlier start.
  bootstrap::RunTestRanks(3, [](bootstrap::TestRank& self) {
    EXPECT_TRUE(Throws(ErrorCode::kOutOfMemory, "rank 1: full",
                       [&] { StartTwoLevelsAt({.second_has_memory = false}, true, self); }));
  });
}

TEST(Startup, EveryRankLearnsWhyNothingCanServe) {
  ExpectFailure({.second_machine = 1, .second_nccl = 0},
                "several machines), but rank 1: install it");
  ExpectFailure({.backend = BackendChoice::kNccl, .second_nccl = 0}, "rank 1: install it");
  ExpectFailure({.second_machine = 1, .second_nccl = 22705}, "NCCL 2.27.5 while rank 0 has 2.28.3");
  ExpectFailure({.backend = BackendChoice::kNccl, .second_gpu = 0}, "ranks 0 and 1 share a GPU");
  ExpectFailure({.backend = BackendChoice::kNative, .peer_access = false, .host_memory = false},
                "(no link; no node), but the option backend is native");
  ExpectFailure({.second_machine = 1, .nccl_starts = false}, "no interface", ErrorCode::kNccl);
  ExpectFailure({.second_has_memory = false}, "rank 1: full", ErrorCode::kOutOfMemory);
}

}  // namespace
}  // namespace allfold
