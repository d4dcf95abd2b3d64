#include "core/backends/set.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "core/backends/cuda/backend.h"
#include "core/backends/cuda/lower_level.h"
#include "core/backends/host/backend.h"
#include "core/backends/nccl/backend.h"
#include "core/backends/ucx/backend.h"
#include "core/base/log.h"
#include "core/config/agreement.h"
#include "core/device/devices.h"

namespace allfold {
namespace {

// Why NCCL cannot serve, as far as that shows without starting it.
std::optional<std::string> FindNcclObstacle(const BackendContext& context, Topology& topology,
                                            const Providers& providers) {
  std::map<std::pair<Identity, Identity>, size_t> users;
  for (size_t rank = 0; rank < topology.ranks.size(); ++rank) {
    const Placement& placement = topology.ranks[rank];
    const auto [user, first] = users.emplace(std::pair(placement.nccl_host, placement.gpu), rank);
    if (first) continue;
    return "ranks " + std::to_string(user->second) + " and " + std::to_string(rank) +
           " share a GPU, and NCCL needs one for each rank";
  }

  // Loading comes this late because it is slow, and because the first copy that a process loads
  // is also the one that a framework gets afterwards.
  const nccl::Library library = providers.find_nccl(context.settings.nccl_library);
  std::optional<Error> problem;
  if (library.version == 0) problem.emplace(ErrorCode::kUnsupported, library.problem);
  std::vector<std::string> versions;
  try {
    versions =
        GatherOrThrow(context.channel, "finding NCCL", problem, std::to_string(library.version));
  } catch (const Error& error) {
    context.health.Check();
    return error.what();
  }
  for (size_t rank = 0; rank < versions.size(); ++rank) {
    topology.ranks[rank].nccl_version = std::stoi(versions[rank]);
    if (versions[rank] == versions[0]) continue;
    return "rank " + std::to_string(rank) + " has NCCL " +
           nccl::VersionText(topology.ranks[rank].nccl_version) + " while rank 0 has " +
           nccl::VersionText(topology.ranks[0].nccl_version) + "; install one version for all";
  }
  return std::nullopt;
}

// A GPU that is only hidden by CUDA_VISIBLE_DEVICES can still be reached, so this is a hint, for
// when starting has failed. Each rank has its own.
std::string HiddenGpuHint(const Topology& topology, const Providers& providers) {
  const std::vector<Identity> visible = providers.visible_gpus();
  for (size_t rank = 0; rank < topology.ranks.size(); ++rank) {
    if (std::ranges::count(visible, topology.ranks[rank].gpu) != 0) continue;
    return "; the GPU of rank " + std::to_string(rank) +
           " is hidden from its peers, as by srun --gpus-per-task or a container for each rank: "
           "let "
           "every rank see all of the job's GPUs, as with --gpus-per-node";
  }
  return "";
}

// Collective. All ranks go by the worst link that any of them has. NVML is slow to start, so it is
// left alone where no call would cross a link.
void ExamineLinks(const BackendContext& context, const Providers& providers, Situation& situation) {
  const Settings& settings = context.settings;
  if (!situation.on_gpu || situation.most_on_a_machine > kMaxCudaWorldSize ||
      (settings.backend == BackendChoice::kNccl && settings.algorithm != Algorithm::kTwoLevel)) {
    return;
  }
  const std::vector<Placement>& ranks = context.topology.ranks;
  const Placement& own = ranks[context.channel.rank()];
  std::vector<Identity> peers;
  for (const Placement& rank : ranks) {
    if (rank.machine == own.machine && rank.gpu != own.gpu) peers.push_back(rank.gpu);
  }
  device::Link link;
  if (!peers.empty() || WhyHostMemory(settings, situation) != nullptr) {
    link = providers.examine_link(own.gpu, peers);
  }
  if (!link.problem.empty() && !link.nvlink) {
    Log(settings, context.channel.rank(), LogLevel::kWarn,
        "the link is taken to be PCIe, as " + link.problem);
  }
  const std::array<int32_t, 2> facts = {link.nvlink || peers.empty() ? 1 : 0,
                                        PcieSpeed(link.pcie_generation, link.pcie_width)};
  situation.pcie_speed = INT32_MAX;
  for (const auto& [nvlink, speed] : context.channel.AllGatherValue("links", facts)) {
    situation.nvlink = situation.nvlink && nvlink != 0;
    situation.pcie_speed = std::min(situation.pcie_speed, speed);
  }
}

struct Candidate {
  BackendKind kind;
  std::unique_ptr<Backend> (*make)(const BackendContext&);
  decltype(&FindNcclObstacle) find_obstacle;  // Null where only starting tells.
  decltype(&HiddenGpuHint) find_hint;
  bool Situation::* works;
  bool fails_together;  // Whether every error of its start is one that all ranks get.
  const char* route;
  bool host_memory = false;
};

// In the order of starting. Whether routing needs one may depend on how the others fared.
constexpr std::array<Candidate, kBackendKindCount + 1> kCandidates = {{
    {BackendKind::kHost, host::MakeBackend, nullptr, nullptr, &Situation::native_works, false,
     "native"},
    {BackendKind::kCuda, cuda::MakeBackend, nullptr, HiddenGpuHint, &Situation::native_works, false,
     "peer-access"},
    {BackendKind::kCuda, cuda::MakeBackend, nullptr, nullptr, &Situation::host_memory_works, false,
     "host-memory", true},
    {BackendKind::kNccl, nccl::MakeBackend, FindNcclObstacle, nullptr, &Situation::nccl_works, true,
     "NCCL"},
    {BackendKind::kUcx, ucx::MakeBackend, nullptr, nullptr, &Situation::ucx_works, true, "UCX"},
}};

// Why the back end cannot serve these ranks, or nothing once it has started.
std::optional<Error> TryStart(const Candidate& candidate, BackendContext context,
                              const Providers& providers, StartedBackends& started) {
  context.host_memory = candidate.host_memory;
  std::unique_ptr<Backend> backend;  // Outlives the handler, so that peers hear the cause first.
  try {
    backend = providers.make_backend(candidate.kind, context);
    backend->Start();
  } catch (const Error& error) {
    const bool shared = candidate.fails_together || error.code() == ErrorCode::kUnsupported;
    if (shared && !context.health.failed()) return error;
    throw Error(context.health.Fail(Blame(context.channel.rank(), error)));
  }
  started.Add(candidate.kind, std::move(backend));
  return std::nullopt;
}

// Empty, on every rank alike, if routing would not choose two levels or some machine cannot serve.
LowerLevel StartLowerLevel(BackendContext context, const Providers& providers,
                           Situation& situation) {
  if (!UsesTwoLevels(context.settings, situation)) return {};
  context.host_memory = WhyHostMemory(context.settings, situation) != nullptr;
  const int rank = context.channel.rank();
  LowerLevel level;  // Outlives the handler, so that peers hear the cause first.
  try {
    level = providers.make_lower_level(context);
    level.backend->Start();
    return level;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnsupported || context.health.failed()) {
      throw Error(context.health.Fail(Blame(rank, error)));
    }
    situation.native_works = false;
    Log(context.settings, rank, LogLevel::kWarn,
        std::string("no two-level all-reduce: ") + error.what());
  }
  return {};
}

}  // namespace

LowerLevel MakeLowerLevel(const BackendContext& context) { return cuda::MakeLowerLevel(context); }

void StartedBackends::Add(BackendKind kind, std::unique_ptr<Backend> backend) {
  by_kind_[static_cast<size_t>(kind)] = backend.get();
  newest_first_.insert(newest_first_.begin(), std::move(backend));
}

void StartedBackends::Release() {
  while (!newest_first_.empty()) newest_first_.erase(newest_first_.begin());
}

std::vector<Identity> VisibleGpus() {
  std::vector<Identity> gpus(device::Count());
  for (size_t i = 0; i < gpus.size(); ++i) gpus[i] = device::Describe(static_cast<int>(i)).uuid;
  return gpus;
}

std::unique_ptr<Backend> MakeBackend(BackendKind kind, const BackendContext& context) {
  return std::ranges::find(kCandidates, kind, &Candidate::kind)->make(context);
}

StartedBackends StartBackends(const BackendContext& context, Topology& topology,
                              const Providers& providers) {
  const Settings& settings = context.settings;
  StartedBackends started;
  Situation& situation = started.situation = Summarize(topology, settings.device != kCpuDevice);
  ExamineLinks(context, providers, situation);
  // By route: why it cannot serve.
  std::map<std::string, std::string> problems = {
      {"NCCL", "the option backend is native; set it to auto"},
      {"UCX", "the option backend is native; set it to auto"}};
  if (const char* obstacle = NativeObstacle(settings, situation)) problems["native"] = obstacle;

  LowerLevel lower = StartLowerLevel(context, providers, situation);
  BackendContext with_neighbours = context;
  with_neighbours.neighbours = lower.neighbours;

  const auto is_missing = [&](const Candidate& candidate) {
    const bool host_memory =
        candidate.kind == BackendKind::kCuda && WhyHostMemory(settings, situation) != nullptr;
    return candidate.host_memory == host_memory && !started.Has(candidate.kind) &&
           Uses(candidate.kind, settings, situation);
  };
  std::optional<Error> failure;  // Of the latest start.
  for (const Candidate* next = nullptr;
       (next = std::ranges::find_if(kCandidates, is_missing)) != kCandidates.end();) {
    std::optional<std::string> problem;
    if (next->find_obstacle != nullptr) problem = next->find_obstacle(context, topology, providers);
    // That NCCL is not there is usual. That something is there and does not work is not.
    const LogLevel level = problem && (!situation.peer_access_disabled || started.size() != 0)
                               ? LogLevel::kInfo
                               : LogLevel::kWarn;
    failure = problem ? std::nullopt : TryStart(*next, with_neighbours, providers, started);
    if (failure)
      problem = failure->what() +
                (next->find_hint != nullptr ? next->find_hint(topology, providers) : "");
    if (!problem) continue;
    situation.*next->works = false;
    if (next->kind == BackendKind::kCuda) {
      std::string& native = problems["native"];
      native += (native.empty() ? "" : "; ") + *problem;
    } else {
      problems[next->route] = *problem;
    }
    Log(settings, context.channel.rank(), level,
        std::string("no ") + next->route + " route: " + *problem);
  }

  if (started.size() != 0) {
    if (lower.backend) started.AddBeneath(std::move(lower.backend));
    return started;
  }
  if (failure && failure->code() != ErrorCode::kUnsupported) throw Error(*failure);
  if (!situation.on_gpu && settings.backend == BackendChoice::kNccl) {
    throw Error(ErrorCode::kUnsupported,
                "a communicator on the CPU runs on shared memory and UCX, never on NCCL, but " +
                    problems["native"]);
  }
  const std::string library = situation.on_gpu ? "NCCL" : "UCX";
  throw Error(ErrorCode::kUnsupported, "these ranks need " + library + " (" + problems["native"] +
                                           "), but " + problems[library]);
}

}  // namespace allfold
