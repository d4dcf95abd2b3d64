#include "core/backends/startup.h"

#include <map>
#include <optional>
#include <string>
#include <utility>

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
  started.backends.push_back(std::move(backend));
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

}  // namespace

StartedBackends StartBackends(const BackendContext& context, Topology& topology,
                              const Providers& providers) {
  const Settings& settings = context.settings;
  const int rank = context.channel.rank();
  StartedBackends started = {Summarize(topology, settings.device != kCpuDevice), {}};
  Situation& situation = started.situation;

  std::optional<std::string> native_problem;
  if (const char* obstacle = NativeObstacle(settings, situation)) {
    native_problem = obstacle;
  } else {
    native_problem = TryStart(situation.on_gpu ? BackendKind::kCuda : BackendKind::kHost, context,
                              providers, started);
    situation.native_works = !native_problem;
    if (native_problem) Log(settings, rank, LogLevel::kWarn, "no native route: " + *native_problem);
  }

  std::optional<std::string> nccl_problem;
  if (UsesNccl(settings, situation)) {
    nccl_problem = FindNcclObstacle(context, topology, providers);
    if (!nccl_problem) nccl_problem = TryStart(BackendKind::kNccl, context, providers, started);
    situation.nccl_works = !nccl_problem;
    if (nccl_problem) Log(settings, rank, LogLevel::kInfo, "no NCCL route: " + *nccl_problem);
  }

  if (!started.backends.empty()) return started;
  const std::string cause = native_problem.value_or("");
  if (!situation.on_gpu) {
    throw Error(
        ErrorCode::kUnsupported,
        "a communicator on the CPU runs on one machine's shared memory, never on NCCL, but " +
            cause);
  }
  throw Error(ErrorCode::kUnsupported,
              "these ranks need NCCL (" + cause + "), but " +
                  nccl_problem.value_or("the option backend is native; set it to auto"));
}

}  // namespace allfold
