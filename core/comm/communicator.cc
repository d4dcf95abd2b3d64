// Calls and their outcome. Run is hot: unless it fails or logs, it allocates nothing.
#include "core/comm/communicator.h"

#include <algorithm>
#include <chrono>
#include <string>
#include <thread>

#include "core/base/log.h"
#include "core/base/trace.h"
#include "core/call/arguments.h"
#include "core/config/agreement.h"
#include "core/device/runtime.h"
#include "core/device/stream.h"

namespace allfold {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxReasonSize = 1024;
constexpr auto kSpinTime = std::chrono::milliseconds(5);
constexpr auto kLongestSleep = std::chrono::milliseconds(1);
constexpr auto kInterruptPeriod = std::chrono::milliseconds(25);

// The mutex admits one writer, so this needs no read-modify-write.
void Add(std::atomic<uint64_t>& counter, uint64_t amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

// Benchmarks time the wait, so it oversleeps by no more than about a hundredth of its length.
void Pause(Clock::duration waited) {
  if (waited < kSpinTime) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min<Clock::duration>(waited / 128, kLongestSleep));
  }
}

}  // namespace

void Communicator::Poll() const {
  for (const auto& backend : started_.backends) backend->Poll();
}

void Communicator::Check() const {
  Poll();
  health_.Check();
}

void Communicator::CheckRunning() const {
  Check();
  if (shut_down_) {
    throw Error(ErrorCode::kInvalidState, "the communicator is shut down; restart it first");
  }
}

void Communicator::Run(Call call) {
  const bool receives = call.shape.collective == Collective::kBroadcast && call.shape.root != rank_;
  if (receives) call.input = call.output;
  const Extents extents = CheckCall(call, rank_, world_size());
  const Route route = ChooseRoute(call.shape, settings_, started_.situation);
  const uint64_t bytes = InputBytes(call.shape, world_size());
  const TraceRange range(CollectiveName(call.shape.collective), bytes);

  const std::scoped_lock lock(mutex_);
  CheckRunning();
  if (settings_.log == LogLevel::kDebug) {
    Log(settings_, rank_, LogLevel::kDebug,
        Describe(Sign(call.shape)) + " by " + BackendName(static_cast<int>(route.backend)) + " " +
            AlgorithmName(static_cast<int>(route.algorithm)));
  }
  if (device() == kCpuDevice) {
    residence_.Check(extents.view(), false);
    channel_->CountCall();  // Before it blocks, so that a peer's goodbye releases it.
    started_.Of(route.backend).Run(call, route.algorithm);
  } else {
    RunOnGpu(call, route, extents);
    channel_->CountCall();  // Afterwards, since a call that CUDA refused was never made.
  }
  Counter& counter =
      counters_[static_cast<size_t>(route.backend)][static_cast<size_t>(route.algorithm)];
  Add(counter.calls, 1);
  Add(counter.bytes, bytes);
}

void Communicator::RunOnGpu(Call& call, const Route& route, const Extents& extents) {
  const device::Guard guard(device());
  Backend& backend = started_.Of(route.backend);
  call.captured = device::IsCapturing(call.stream);
  // An eager native call only launches, which every capture mode allows.
  std::optional<device::RelaxedCapture> relaxed;
  if (call.captured || route.backend != BackendKind::kCuda) relaxed.emplace();
  residence_.Check(extents.view(), call.captured);
  if (call.captured) {
    backend.Run(call, route.algorithm);
    return;
  }
  const std::optional<uint64_t> stream_id = device::StreamId(call.stream);
  if (eager_backend_ != nullptr && (!stream_id || stream_id != eager_stream_id_)) {
    eager_backend_->OrderBefore(call.stream);
  }
  backend.Run(call, route.algorithm);
  eager_backend_ = &backend;
  eager_stream_id_ = stream_id;
}

bool Communicator::IsIdle(uintptr_t stream) const {
  try {
    return device::IsIdle(stream);
  } catch (const Error& error) {
    // A kernel faulted, so this rank's collectives will never arrive: tell the peers now.
    throw Error(health_.Fail(Blame(rank_, error)));
  }
}

bool Communicator::Wait(uintptr_t stream, int64_t timeout_ms) const {
  Check();
  if (device() == kCpuDevice) return true;
  const TraceRange range("wait");
  const device::Scope scope(device());
  device::CheckNotCapturing(stream);
  const Clock::time_point start = Clock::now();
  Clock::duration next_interrupt = kInterruptPeriod;
  while (!IsIdle(stream)) {
    Check();
    const Clock::duration waited = Clock::now() - start;
    if (timeout_ms >= 0 && waited / std::chrono::milliseconds(1) >= timeout_ms) return false;
    if (waited >= next_interrupt) {
      if (settings_.interrupted && settings_.interrupted()) throw InterruptedError(rank_);
      next_interrupt = waited + kInterruptPeriod;
    }
    Pause(waited);
  }
  Check();  // A kernel records its failure just before it returns.
  for (const auto& backend : started_.backends) {
    if (!backend->TakeStoppedReplay()) continue;
    throw Error(ErrorCode::kInvalidState,
                "a graph was replayed while the communicator was shut down, so its outputs are "
                "not valid; restart the communicator first");
  }
  return true;
}

void Communicator::Abort(std::string_view reason) {
  Poll();  // An earlier failure on the GPU is the first cause.
  std::string message = "rank " + std::to_string(rank_) + " aborted the communicator";
  if (!reason.empty()) message.append(": ").append(reason.substr(0, kMaxReasonSize));
  health_.Fail(Error(ErrorCode::kAborted, message, rank_));
}

Route Communicator::GetRoute(const Shape& shape) const {
  CheckShape(shape, world_size());
  return ChooseRoute(shape, settings_, started_.situation);
}

Communicator::Traffic Communicator::GetTraffic(BackendKind backend, Algorithm algorithm) const {
  const Counter& counter = counters_[static_cast<size_t>(backend)][static_cast<size_t>(algorithm)];
  return {counter.calls, counter.bytes};
}

uint64_t Communicator::DirectCalls() const {
  uint64_t calls = 0;
  for (const auto& backend : started_.backends) {
    if (Registrar* registrar = backend->registrar()) calls += registrar->DirectCalls();
  }
  return calls;
}

}  // namespace allfold
