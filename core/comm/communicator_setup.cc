// Making and releasing a communicator.
#include <algorithm>
#include <chrono>
#include <exception>
#include <string>
#include <utility>

#include "core/backends/backends.h"
#include "core/backends/nccl/library.h"
#include "core/base/log.h"
#include "core/base/trace.h"
#include "core/comm/communicator.h"
#include "core/config/agreement.h"
#include "core/device/devices.h"
#include "core/device/runtime.h"
#include "core/routing/placement.h"

namespace allfold {
namespace {

// How long a rank that already knows it will fail waits for peers to tell them why.
constexpr std::chrono::nanoseconds kCourtesyTimeout = std::chrono::seconds(10);

int ChooseDevice(bool by_launcher) {
  const int count = device::Count();
  if (count == 0) return kCpuDevice;
  return by_launcher ? bootstrap::LauncherLocalRank() % count : device::Current();
}

nccl::Library FindNccl(const std::string& path_setting) { return nccl::Probe(path_setting); }

void CheckNcclSetting(const Settings& settings) {
  if (settings.nccl_library.empty() || settings.backend == BackendChoice::kNative) return;
  const nccl::Library library = FindNccl(settings.nccl_library);
  if (library.version == 0) throw Error(ErrorCode::kUnsupported, library.problem);
}

}  // namespace

Communicator::Communicator(Options::Resolved resolved, bool by_launcher)
    : settings_(std::move(resolved.settings)), problem_(std::move(resolved.error)) {
  if (problem_) return;
  try {
    if (settings_.device == kAutoDevice) settings_.device = ChooseDevice(by_launcher);
    if (settings_.device != kCpuDevice) {
      device::CheckOrdinal(settings_.device);
      CheckNcclSetting(settings_);
    }
    const device::Scope scope(settings_.device);  // Making the context may fail too.
    placement_ = FindPlacement(settings_);
    residence_ = ResidenceCheck(settings_.device);
  } catch (const Error& error) {
    problem_ = error;
  }
}

Communicator::~Communicator() {
  if (started_.backends.empty()) return;
  channel_->SetTick([] {});
  std::optional<device::Scope> scope;
  try {
    scope.emplace(settings_.device);
  } catch (const std::exception& error) {
    // CUDA has gone, as at exit. The back ends still have threads and descriptors to release.
    Log(settings_, rank_, LogLevel::kDebug, error.what());
  }
  while (!started_.backends.empty()) started_.backends.pop_back();
}

bootstrap::ChannelOptions Communicator::MakeChannelOptions() const {
  return {.health = &health_,
          .timeout = problem_ ? std::min(settings_.timeout, kCourtesyTimeout) : settings_.timeout,
          .interrupted = settings_.interrupted};
}

void Communicator::Start(std::optional<int> parent_ranks_per_gpu) {
  rank_ = channel_->rank();
  failure_log_.emplace(health_, [this](const Error& cause) {
    Log(settings_, rank_, LogLevel::kError, std::string("failed: ") + cause.what());
  });
  const std::string own(reinterpret_cast<const char*>(&placement_), sizeof(Placement));
  for (const std::string& bytes : AgreeOnSettings(*channel_, settings_, problem_, own)) {
    bytes.copy(reinterpret_cast<char*>(&topology_.ranks.emplace_back()), sizeof(Placement));
  }
  topology_.ranks_per_gpu = parent_ranks_per_gpu.value_or(CountRanksPerGpu(topology_.ranks));
  topology_.is_group = parent_ranks_per_gpu.has_value();
  {
    const device::Scope scope(settings_.device);
    started_ = StartBackends({settings_, topology_, *channel_, health_}, topology_,
                             {MakeBackend, FindNccl});
  }
  channel_->SetTick([this] { Poll(); });

  const Route route = GetRoute({.collective = Collective::kAllReduce});
  Log(settings_, rank_, LogLevel::kInfo,
      "joined " + std::to_string(world_size()) + " ranks on " +
          (device() == kCpuDevice ? "the CPU" : "CUDA device " + std::to_string(device())) +
          "; back end " + BackendName(static_cast<int>(route.backend)) +
          (route.backend == BackendKind::kNccl ? std::string(", as ") + route.reason : "") +
          (started_.backends.size() > 1 ? ", and nccl above native_max_size" : ""));
}

Communicator::Pointer Communicator::Join(const Options& options, bool by_launcher,
                                         const Connect& connect) {
  const TraceRange range("join");
  Pointer joined(new Communicator(options.Resolve(nullptr), by_launcher));
  try {
    joined->channel_ = connect(joined->settings_, joined->MakeChannelOptions());
  } catch (const Error& error) {
    throw Error(joined->problem_.value_or(error));
  }
  joined->lineage_ = Lineage(joined->channel_->size());
  joined->Start(std::nullopt);
  return joined;
}

Communicator::Pointer Communicator::JoinById(const bootstrap::UniqueId& id, int rank,
                                             int world_size, const Options& options) {
  return Join(options, false, [&](const Settings&, const bootstrap::ChannelOptions& channel) {
    return bootstrap::JoinById(id, rank, world_size, channel);
  });
}

Communicator::Pointer Communicator::JoinByAddress(const std::string& host, uint16_t port, int rank,
                                                  int world_size, const Options& options) {
  return Join(
      options, false, [&](const Settings& settings, const bootstrap::ChannelOptions& channel) {
        return bootstrap::JoinByAddress(host, port, settings.token, rank, world_size, channel);
      });
}

Communicator::Pointer Communicator::JoinByLauncher(const Options& options) {
  return Join(options, true,
              [](const Settings& settings, const bootstrap::ChannelOptions& channel) {
                return bootstrap::JoinByLauncher(settings.token, channel);
              });
}

Communicator::Pointer Communicator::NewChild(const Options& options) const {
  return Pointer(new Communicator(options.Resolve(&settings_), false));
}

Communicator::Pointer Communicator::NewGroup(const int32_t* ranks, size_t count,
                                             const Options& options) {
  const TraceRange range("new_group");
  const std::scoped_lock lock(mutex_);
  Check();
  const std::vector<int> members = AgreeOnMembers(*channel_, ranks, count);
  Pointer group = NewChild(options);
  group->lineage_ = lineage_.NextGroup(members);
  group->channel_ = channel_->Split(members, group->MakeChannelOptions());
  if (!group->channel_) return nullptr;
  group->Start(topology_.ranks_per_gpu);
  group->lineage_.Enroll(group);
  return group;
}

Communicator::Pointer Communicator::NewFromSurvivors(const Options& options) {
  const TraceRange range("new_from_survivors");
  Poll();
  if (!health_.failed()) {
    throw Error(ErrorCode::kInvalidState,
                "the communicator has not failed; abort it first, or make a group of it");
  }
  const std::scoped_lock lock(mutex_);
  Pointer successor = NewChild(options);
  bootstrap::Channel::Subset survivors = channel_->Regroup(successor->MakeChannelOptions());
  successor->channel_ = std::move(survivors.channel);
  successor->lineage_ = lineage_.NextSuccessor(survivors.members);
  successor->Start(topology_.is_group ? std::optional(topology_.ranks_per_gpu) : std::nullopt);
  successor->lineage_.Enroll(successor);
  return successor;
}

}  // namespace allfold
