#include "core/routing/routing.h"

#include <algorithm>
#include <array>
#include <map>

#include "core/routing/switch_points.h"

namespace allfold {
namespace {

static_assert(kMaxHostWorldSize == 64 && kMaxCudaWorldSize == 8, "NativeObstacle names the limits");

bool IsOnPcie(const Settings& settings, const Situation& situation) {
  return WhyHostMemory(settings, situation) != nullptr || (situation.on_gpu && !situation.nvlink);
}

SwitchPoints DefaultsOf(const Settings& settings, const Situation& situation) {
  if (!IsOnPcie(settings, situation)) {
    return DefaultSwitchPoints(situation.world_size, situation.on_gpu, situation.shared_gpu);
  }
  const auto model =
      WhyHostMemory(settings, situation) != nullptr ? HostMemorySwitchPoints : PcieSwitchPoints;
  SwitchPoints points = model(situation.world_size, situation.pcie_speed, situation.ranks_per_gpu);
  if (situation.shared_gpu) points.native_max_size = UINT64_MAX;
  return points;
}

SwitchPoints SwitchPointsOf(const Settings& settings, const Situation& situation) {
  SwitchPoints defaults = DefaultsOf(settings, situation);
  defaults.one_shot_max_size = settings.one_shot_max_size.value_or(defaults.one_shot_max_size);
  if (!situation.on_gpu) return defaults;
  return {defaults.one_shot_max_size,
          settings.two_shot_max_size.value_or(defaults.two_shot_max_size),
          settings.native_max_size.value_or(defaults.native_max_size)};
}

// Whether NCCL takes the calls above native_max_size. In deterministic mode it would only move
// the data, which the native route does in fewer steps.
bool NcclTakesLargeCalls(const Settings& settings, const Situation& situation) {
  return situation.nccl_works && settings.backend == BackendChoice::kAuto &&
         !settings.deterministic && situation.world_size > 1;
}

BackendKind NativeBackend(const Situation& situation) {
  return situation.on_gpu ? BackendKind::kCuda : BackendKind::kHost;
}

// Whether NCCL could only move the data of this reduction.
bool IsBeyondNccl(const Shape& shape) {
  return shape.traits().reduces && (IsBitwise(shape.op) || !Is<kReducedByNccl>(shape.dtype));
}

Route NcclRoute(const Shape& shape, const Settings& settings, const char* reason) {
  const bool ordered = (shape.traits().reduces && settings.deterministic) || IsBeyondNccl(shape);
  return {BackendKind::kNccl, ordered ? Algorithm::kOrdered : Algorithm::kDelegated, reason};
}

// The model holds for machines that are alike, and whose ranks have a GPU each, on NVLink.
uint64_t TwoLevelMaxSize(const Settings& settings, const Situation& situation) {
  if (settings.two_level_max_size) return *settings.two_level_max_size;
  if (situation.shared_gpu || situation.fewest_on_a_machine != situation.most_on_a_machine ||
      IsOnPcie(settings, situation)) {
    return 0;
  }
  return DefaultTwoLevelMaxSize(situation.machines, situation.most_on_a_machine);
}

// Why a call takes two levels, or null if it does not. An average does not, since each level would
// have to divide, or else a float16 sum could overflow where NCCL's does not.
const char* WhyTwoLevels(const Shape& shape, const Settings& settings, const Situation& situation) {
  const Traits& traits = shape.traits();
  if (!traits.reduces || traits.scatters || traits.to_root || shape.op == ReduceOp::kAvg ||
      IsBeyondNccl(shape) || !UsesTwoLevels(settings, situation)) {
    return nullptr;
  }
  if (settings.algorithm == Algorithm::kTwoLevel) return "the option algorithm is set";
  const uint64_t bytes = InputBytes(shape, situation.world_size);
  if (bytes < settings.two_level_min_size.value_or(0) ||
      bytes > TwoLevelMaxSize(settings, situation)) {
    return nullptr;
  }
  return "the ranks are on several machines, and the message fits two_level_max_size";
}

// Whether one exchange would leave the root with all the work. On GPUs that is sending the message
// to each peer. On the CPU, where it is posted once, that is adding up every rank's. A large
// broadcast through host memory is written once too.
bool BurdensRoot(const Traits& traits, const Settings& settings, const Situation& situation) {
  if (WhyHostMemory(settings, situation) != nullptr) return false;
  return situation.world_size > 2 && (situation.on_gpu ? traits.from_root && !traits.scatters
                                                       : traits.to_root && traits.reduces);
}

// Two-shot spares each rank's link all but two copies of the message, at the price of a second
// round. With a root, and two ranks, there is nothing to spare.
Algorithm UcxAlgorithm(const Shape& shape, const Settings& settings, int world_size) {
  const Traits& traits = shape.traits();
  const bool rooted = traits.from_root || traits.to_root;
  if (traits.scatters || !(traits.reduces || traits.from_root) || (rooted && world_size <= 2)) {
    return Algorithm::kOneShot;
  }
  if (!rooted && settings.algorithm && *settings.algorithm <= Algorithm::kChunked)
    return *settings.algorithm;
  const uint64_t limit = settings.one_shot_max_size.value_or(DefaultUcxOneShotMaxSize(world_size));
  return InputBytes(shape, world_size) <= limit ? Algorithm::kOneShot : Algorithm::kTwoShot;
}

}  // namespace

const char* BackendName(int backend) {
  static constexpr std::array<const char*, kBackendKindCount> kNames = {"host", "cuda", "nccl",
                                                                        "ucx"};
  return backend >= 0 && backend < kBackendKindCount ? kNames[backend] : "unknown";
}

const char* AlgorithmName(int algorithm) {
  static constexpr std::array<const char*, kAlgorithmCount> kNames = {
      "one_shot", "two_shot", "chunked", "delegated", "ordered", "two_level"};
  return algorithm >= 0 && algorithm < kAlgorithmCount ? kNames[algorithm] : "unknown";
}

Machines FindMachines(const Topology& topology) {
  Machines machines;
  std::map<Identity, size_t> numbers;
  for (int rank = 0; rank < std::ssize(topology.ranks); ++rank) {
    const auto [entry, first] = numbers.emplace(topology.ranks[rank].machine, machines.size());
    if (first) machines.emplace_back();
    machines[entry->second].push_back(rank);
  }
  return machines;
}

Situation Summarize(const Topology& topology, bool on_gpu) {
  std::vector<int> sizes;
  for (const auto& ranks : FindMachines(topology)) sizes.push_back(static_cast<int>(ranks.size()));
  return {
      .world_size = static_cast<int>(topology.ranks.size()),
      .on_gpu = on_gpu,
      .one_machine = sizes.size() == 1,
      .shared_gpu = topology.ranks_per_gpu > 1,
      .peer_access_disabled = std::ranges::any_of(topology.ranks, &Placement::peer_access_disabled),
      .machines = static_cast<int>(sizes.size()),
      .fewest_on_a_machine = std::ranges::min(sizes),
      .most_on_a_machine = std::ranges::max(sizes),
      .ranks_per_gpu = topology.ranks_per_gpu};
}

const char* WhyHostMemory(const Settings& settings, const Situation& situation) {
  if (!situation.on_gpu || settings.workspace_memory == WorkspaceMemory::kDevice) return nullptr;
  if (settings.workspace_memory == WorkspaceMemory::kHost) {
    return "through host memory, as the option workspace_memory is host";
  }
  if (!situation.host_memory_works || !situation.one_machine || situation.world_size == 1) {
    return nullptr;
  }
  if (situation.peer_access_disabled) {
    return "through host memory, as NCCL_P2P_DISABLE or NCCL_P2P_LEVEL turns peer access off";
  }
  return situation.native_works ? nullptr
                                : "through host memory, as the GPUs have no working peer access";
}

std::string DescribePath(const Settings& settings, const Situation& situation) {
  if (const char* reason = WhyHostMemory(settings, situation)) return reason;
  if (!situation.nvlink) return "by peer access over PCIe";
  return situation.shared_gpu || situation.world_size == 1 ? "" : "by peer access over NVLink";
}

const char* NativeObstacle(const Settings& settings, const Situation& situation) {
  if (settings.backend == BackendChoice::kNccl) return "the option backend is nccl";
  if (!situation.one_machine) return "the ranks are on several machines";
  if (!situation.on_gpu) {
    if (situation.world_size > kMaxHostWorldSize) return "there are more than 64 ranks";
    return situation.native_works ? nullptr : "the ranks cannot share memory";
  }
  if (situation.world_size > kMaxCudaWorldSize) return "there are more than 8 ranks";
  if (WhyHostMemory(settings, situation) != nullptr) {
    return situation.host_memory_works ? nullptr : "the GPUs cannot share host memory";
  }
  if (situation.peer_access_disabled && situation.nccl_works && situation.world_size > 1 &&
      settings.backend == BackendChoice::kAuto) {
    return "NCCL_P2P_DISABLE or NCCL_P2P_LEVEL turns peer access off";
  }
  if (situation.native_works) return nullptr;
  return situation.host_memory_works
             ? "the GPUs have no working peer access"
             : "the GPUs have no working peer access, and cannot share host memory";
}

bool UsesNccl(const Settings& settings, const Situation& situation) {
  if (!situation.on_gpu || !situation.nccl_works || settings.backend == BackendChoice::kNative) {
    return false;
  }
  return NativeObstacle(settings, situation) != nullptr ||
         (NcclTakesLargeCalls(settings, situation) &&
          SwitchPointsOf(settings, situation).native_max_size != UINT64_MAX);
}

bool UsesTwoLevels(const Settings& settings, const Situation& situation) {
  if (situation.machines < 2 || situation.most_on_a_machine < 2 ||
      situation.most_on_a_machine > kMaxCudaWorldSize || !situation.native_works ||
      situation.peer_access_disabled || settings.deterministic || !UsesNccl(settings, situation)) {
    return false;
  }
  if (settings.algorithm == Algorithm::kTwoLevel) return true;
  return settings.backend == BackendChoice::kAuto &&
         TwoLevelMaxSize(settings, situation) >=
             std::max<uint64_t>(settings.two_level_min_size.value_or(0), 1);
}

bool Uses(BackendKind backend, const Settings& settings, const Situation& situation) {
  if (backend == BackendKind::kNccl) return UsesNccl(settings, situation);
  if (backend == BackendKind::kUcx) {
    return !situation.on_gpu && situation.ucx_works && settings.backend == BackendChoice::kAuto &&
           NativeObstacle(settings, situation) != nullptr;
  }
  return backend == NativeBackend(situation) && NativeObstacle(settings, situation) == nullptr;
}

Route ChooseRoute(const Shape& shape, const Settings& settings, const Situation& situation) {
  const Traits& traits = shape.traits();
  if (const char* obstacle = NativeObstacle(settings, situation)) {
    if (!situation.on_gpu) {
      return {BackendKind::kUcx, UcxAlgorithm(shape, settings, situation.world_size), obstacle};
    }
    if (const char* reason = WhyTwoLevels(shape, settings, situation)) {
      return {BackendKind::kNccl, Algorithm::kTwoLevel, reason};
    }
    return NcclRoute(shape, settings, obstacle);
  }
  const char* const in_host_memory = WhyHostMemory(settings, situation);
  const auto native = [&](Algorithm algorithm, const char* reason) {
    return Route{NativeBackend(situation), algorithm,
                 in_host_memory != nullptr ? in_host_memory : reason};
  };
  if (traits.by_messages) return native(Algorithm::kOneShot, "messages take one route at any size");
  const SwitchPoints limits = SwitchPointsOf(settings, situation);
  const uint64_t bytes =
      std::max(InputBytes(shape, situation.world_size), OutputBytes(shape, situation.world_size));
  const bool large = bytes > limits.native_max_size;
  if (large && NcclTakesLargeCalls(settings, situation) && !IsBeyondNccl(shape)) {
    return NcclRoute(shape, settings, "the message is larger than native_max_size");
  }

  if (BurdensRoot(traits, settings, situation) && bytes > limits.one_shot_max_size) {
    return native(Algorithm::kTwoShot, "the message is larger than one_shot_max_size");
  }
  if (!traits.reduces || traits.scatters || traits.to_root) {
    return native(Algorithm::kOneShot, "this collective needs only one exchange");
  }
  if (settings.algorithm && settings.algorithm != Algorithm::kTwoLevel) {
    return native(*settings.algorithm, "the option algorithm is set");
  }
  if (bytes <= limits.one_shot_max_size) {
    return native(Algorithm::kOneShot, "the message fits one_shot_max_size");
  }
  if (bytes <= limits.two_shot_max_size) {
    return native(Algorithm::kTwoShot, "the message is larger than one_shot_max_size");
  }
  return native(Algorithm::kChunked,
                large && !situation.nccl_works
                    ? "the message is larger than two_shot_max_size, and NCCL is not available"
                    : "the message is larger than two_shot_max_size");
}

}  // namespace allfold
