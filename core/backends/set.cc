#include "core/backends/set.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "core/backends/cuda/backend.h"
#include "core/backends/host/backend.h"
#include "core/backends/nccl/backend.h"
#include "core/base/log.h"
#include "core/config/agreement.h"

namespace allfold {
namespace {

// Why the back end cannot serve these ranks, or nothing once it has started.
std::optional<std::string> TryStart(BackendKind kind, const BackendContext& context,
                                    const Providers& providers, StartedBackends& started) {
  std::unique_ptr<Backend> backend;  // Outlives the handler, so that peers hear the cause first.
  try {
    backend = providers.make_backend(kind, context);
    backend->Start();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kUnsupported && !context.health.failed()) return error.what();
    throw Error(context.health.Fail(Blame(context.channel.rank(), error)));
  }
  started.Add(kind, std::move(backend));
  return std::nullopt;
}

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

struct Candidate {
  BackendKind kind;
  std::unique_ptr<Backend> (*make)(const BackendContext&);
  decltype(&FindNcclObstacle) find_obstacle;  // Null where only starting tells.
  bool Situation::* works;
  LogLevel level;  // Of the line that says why it cannot serve.
  const char* route;
};

// In the order of starting. Whether routing needs one may depend on how the earlier ones fared.
constexpr std::array<Candidate, kBackendKindCount> kCandidates = {{
    {BackendKind::kHost, host::MakeBackend, nullptr, &Situation::native_works, LogLevel::kWarn,
     "native"},
    {BackendKind::kCuda, cuda::MakeBackend, nullptr, &Situation::native_works, LogLevel::kWarn,
     "native"},
    {BackendKind::kNccl, nccl::MakeBackend, FindNcclObstacle, &Situation::nccl_works,
     LogLevel::kInfo, "NCCL"},
}};

}  // namespace

void StartedBackends::Add(BackendKind kind, std::unique_ptr<Backend> backend) {
  by_kind_[static_cast<size_t>(kind)] = backend.get();
  newest_first_.insert(newest_first_.begin(), std::move(backend));
}

void StartedBackends::Release() {
  while (!newest_first_.empty()) newest_first_.erase(newest_first_.begin());
}

std::unique_ptr<Backend> MakeBackend(BackendKind kind, const BackendContext& context) {
  return std::ranges::find(kCandidates, kind, &Candidate::kind)->make(context);
}

StartedBackends StartBackends(const BackendContext& context, Topology& topology,
                              const Providers& providers) {
  const Settings& settings = context.settings;
  StartedBackends started;
  Situation& situation = started.situation = Summarize(topology, settings.device != kCpuDevice);
  // By route: why it cannot serve.
  std::map<std::string, std::string> problems = {
      {"NCCL", "the option backend is native; set it to auto"}};
  if (const char* obstacle = NativeObstacle(settings, situation)) problems["native"] = obstacle;

  for (const Candidate& candidate : kCandidates) {
    if (!Uses(candidate.kind, settings, situation)) continue;
    std::optional<std::string> problem;
    if (candidate.find_obstacle != nullptr)
      problem = candidate.find_obstacle(context, topology, providers);
    if (!problem) problem = TryStart(candidate.kind, context, providers, started);
    if (!problem) continue;
    situation.*candidate.works = false;
    problems[candidate.route] = *problem;
    Log(settings, context.channel.rank(), candidate.level,
        std::string("no ") + candidate.route + " route: " + *problem);
  }

  if (started.size() != 0) return started;
  if (!situation.on_gpu) {
    throw Error(
        ErrorCode::kUnsupported,
        "a communicator on the CPU runs on one machine's shared memory, never on NCCL, but " +
            problems["native"]);
  }
  throw Error(ErrorCode::kUnsupported,
              "these ranks need NCCL (" + problems["native"] + "), but " + problems["NCCL"]);
}

}  // namespace allfold
