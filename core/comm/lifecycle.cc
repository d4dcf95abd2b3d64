#include "core/comm/lifecycle.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <string>
#include <utility>

#include "core/base/standard_descriptors.h"
#include "core/bootstrap/join.h"
#include "core/config/agreement.h"
#include "core/device/devices.h"
#include "core/device/runtime.h"
#include "core/routing/placement.h"

namespace allfold {
namespace {

// How long a rank that already knows it will fail waits for peers to tell them why.
constexpr std::chrono::nanoseconds kCourtesyTimeout = std::chrono::seconds(10);

constexpr size_t kMaxReasonSize = 1024;

int ChooseDevice(bool by_launcher) {
  const int count = device::Count();
  if (count == 0) return kCpuDevice;
  return by_launcher ? bootstrap::LauncherLocalRank() % count : device::Current();
}

void CheckNcclSetting(const Settings& settings) {
  if (settings.nccl_library.empty() || settings.backend == BackendChoice::kNative) return;
  const nccl::Library library = nccl::Probe(settings.nccl_library);
  if (library.version == 0) throw Error(ErrorCode::kUnsupported, library.problem);
}

}  // namespace

Lifecycle::Lifecycle(Options::Resolved resolved, bool by_launcher)
    : settings_(std::move(resolved.settings)), problem_(std::move(resolved.error)) {
  ReserveStandardDescriptors();
  if (problem_) return;
  try {
    if (settings_.device == kAutoDevice) {
      settings_.device = ChooseDevice(by_launcher);
      if (settings_.device == kCpuDevice) why_cpu_ = device::DriverProblem();
    }
    if (settings_.device != kCpuDevice) {
      device::CheckOrdinal(settings_.device);
      CheckNcclSetting(settings_);
    }
    const device::Scope scope(settings_.device);  // Making the context may fail too.
    placement_ = FindPlacement(settings_);
  } catch (const Error& error) {
    problem_ = error;
  }
}

Lifecycle::~Lifecycle() {
  if (backends_.size() == 0) return;
  channel_->SetTick(nullptr);
  std::optional<device::Scope> scope;
  try {
    scope.emplace(settings_.device);
  } catch (const std::exception& error) {
    // CUDA has gone, as at exit. The back ends still have threads and descriptors to release.
    Log(settings_, rank_, LogLevel::kDebug, error.what());
  }
  backends_.Release();
}

bootstrap::ChannelOptions Lifecycle::channel_options() const {
  return {.health = &health_,
          .timeout = problem_ ? std::min(settings_.timeout, kCourtesyTimeout) : settings_.timeout,
          .interrupted = settings_.interrupted,
          .quorum = settings_.quorum};
}

void Lifecycle::Start(std::unique_ptr<bootstrap::Channel> channel,
                      std::optional<int> parent_ranks_per_gpu) {
  channel_ = std::move(channel);
  rank_ = channel_->rank();
  failure_log_.emplace(health_, [this](const Error& cause) {
    Log(settings_, rank_, LogLevel::kError, std::string("failed: ") + cause.what());
  });
  if (!why_cpu_.empty()) {
    Log(settings_, rank_, LogLevel::kWarn, "the device auto is the CPU, because " + why_cpu_);
  }
  const std::string own(reinterpret_cast<const char*>(&placement_), sizeof(Placement));
  for (const std::string& bytes : AgreeOnSettings(*channel_, settings_, problem_, own)) {
    bytes.copy(reinterpret_cast<char*>(&topology_.ranks.emplace_back()), sizeof(Placement));
  }
  topology_.ranks_per_gpu = parent_ranks_per_gpu.value_or(CountRanksPerGpu(topology_.ranks));
  topology_.is_group = parent_ranks_per_gpu.has_value();
  const device::Scope scope(settings_.device);
  backends_ = StartBackends({settings_, topology_, *channel_, health_}, topology_);
  const auto tick = [this] {
    auto soonest = std::chrono::milliseconds::max();
    backends_.ForEach(
        [&](Backend& backend) { soonest = std::min(soonest, backend.Tick().value_or(soonest)); });
    return soonest;
  };
  if (tick() != std::chrono::milliseconds::max()) channel_->SetTick(tick);

  const Route route = RouteOf({});
  const std::string path =
      route.backend == BackendKind::kCuda ? DescribePath(settings_, backends_.situation) : "";
  Log(settings_, rank_, LogLevel::kInfo,
      "joined " + std::to_string(channel_->size()) + " ranks on " +
          (settings_.device == kCpuDevice ? "the CPU"
                                          : "CUDA device " + std::to_string(settings_.device)) +
          "; back end " + BackendName(static_cast<int>(route.backend)) +
          (path.empty() ? "" : ", " + path) +
          (route.backend == BackendKind::kNccl || route.backend == BackendKind::kUcx
               ? std::string(", as ") + route.reason
               : "") +
          (HasSpareNccl() ? ", and nccl above native_max_size" : "") +
          (UsesTwoLevels(settings_, backends_.situation) ? ", with a two-level all-reduce" : ""));
}

Route Lifecycle::RouteOf(const Shape& shape) const {
  Situation situation = backends_.situation;
  if (nccl_is_down_) situation.nccl_works = false;
  return ChooseRoute(shape, settings_, situation);
}

void Lifecycle::CheckProcess() const {
  if (!inherited()) return;
  throw Error(ErrorCode::kInvalidState,
              "a communicator cannot be used in a process that was forked after it was made");
}

void Lifecycle::Check() const {
  CheckProcess();
  Poll();
  health_.Check();
}

void Lifecycle::CheckRunning() const {
  Check();
  if (shut_down_) {
    throw Error(ErrorCode::kInvalidState, "the communicator is shut down; restart it first");
  }
}

void Lifecycle::Abort(std::string_view reason) {
  CheckProcess();
  Poll();  // An earlier failure on the GPU is the first cause.
  std::string message = "rank " + std::to_string(rank_) + " aborted the communicator";
  if (!reason.empty()) message.append(": ").append(PlainText(reason, kMaxReasonSize));
  health_.Fail(Error(ErrorCode::kAborted, message, rank_));
}

void Lifecycle::SetShutDown(bool shut_down) {
  channel_->Barrier(shut_down ? "shutting down" : "restarting");
  ReserveStandardDescriptors();
  ForEachBackend([&](Backend& backend) { shut_down ? backend.Stop() : Restart(backend); });
  shut_down_ = shut_down;
  Log(settings_, rank_, LogLevel::kInfo, shut_down ? "shut down" : "restarted");
}

void Lifecycle::Restart(Backend& backend) {
  const bool is_spare = HasSpareNccl() && &backend == &backends_.Of(BackendKind::kNccl);
  try {
    backend.Start();
    if (is_spare) nccl_is_down_ = false;
  } catch (const Error& error) {
    if (!is_spare || health_.failed()) throw;
    nccl_is_down_ = true;
    Log(settings_, rank_, LogLevel::kWarn, std::string("no NCCL route: ") + error.what());
  }
}

void Lifecycle::ForEachBackend(const std::function<void(Backend&)>& step) {
  try {
    const device::Scope scope(settings_.device);
    backends_.ForEach(step);
  } catch (const Error& error) {
    // A refusal changed nothing, and the caller may try again.
    if (error.code() == ErrorCode::kInvalidArgument || error.code() == ErrorCode::kInvalidState)
      throw;
    Poll();
    throw Error(health_.Fail(Blame(rank_, error)));
  }
}

}  // namespace allfold
