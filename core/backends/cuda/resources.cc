#include "core/backends/cuda/resources.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>

#include "core/device/runtime.h"
#include "core/device/stream.h"
#include "kernels/cuda/launch.h"

namespace allfold::cuda {
namespace {

using namespace std::chrono_literals;

// CUDA tears itself down at exit, and no thread of ours may be inside it then.
class ExitGate {
 public:
  // Runs `step` and returns its result, unless the process is exiting.
  template <typename Step>
  static std::optional<bool> Pass(Step step) {
    // Registered after CUDA's own handler, so it runs before it.
    static const bool kRegistered = std::atexit(Shut) == 0;
    struct Visit {
      Visit() { ++inside_; }
      ~Visit() { --inside_; }
    } const visit;
    return kRegistered && !shut_ ? std::optional<bool>(step()) : std::nullopt;
  }

 private:
  static void Shut() {
    shut_ = true;
    const auto deadline = std::chrono::steady_clock::now() + 1s;
    while (inside_ != 0 && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(1ms);
    }
  }

  static inline std::atomic<bool> shut_ = false;
  static inline std::atomic<int> inside_ = 0;
};

// The kernels bound their own waits, so this ends.
void ReleaseWhenIdle(Resources* resources) {
  bool closed = false;
  const auto step = [&] {
    try {
      const device::Scope scope(resources->device);
      const auto side = reinterpret_cast<uintptr_t>(resources->side_stream.get());
      if (side != 0 && !device::IsIdle(side)) return false;
      if (!closed) {
        if (resources->Snapshot().eager_blocks != resources->eager_blocks) return false;
        resources->Close(/*departs=*/resources->connected);
        closed = true;
      }
      if (!resources->IsIdle(resources->Snapshot())) return false;
      delete resources;
    } catch (...) {
      delete resources;  // The context is broken or gone, so no kernel is running.
    }
    return true;
  };
  for (auto pause = 50us; ExitGate::Pass(step) == false; pause = std::min(2 * pause, 20'000us)) {
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace

Resources::Resources(int ordinal) : device(ordinal), state(AcquireState()) {
  device::Check(gpu::HasHopperFeatures(&has_hopper_features), "examining the kernels");
  stream = device::NewStream();
  cudaEvent_t new_event = nullptr;
  device::Check(cudaEventCreateWithFlags(&new_event, cudaEventDisableTiming), "making an event");
  event.reset(new_event);

  *state->host = {};
  args.state = state->device;
  args.status = &state->mapped_host->status;
  device::Check(cudaMemsetAsync(args.state, 0, sizeof(gpu::State), stream.get()), "clearing state");
  Close();
}

void Resources::Finish(const char* doing) const {
  device::Check(cudaStreamSynchronize(stream.get()), doing);
}

const gpu::Progress& Resources::Snapshot() const {
  gpu::Progress& snapshot = state->host->snapshot;
  device::Check(cudaMemcpyAsync(&snapshot, &state->device->progress, sizeof(snapshot),
                                cudaMemcpyDeviceToHost, stream.get()),
                "reading the kernels' progress");
  Finish("reading the kernels' progress");
  return snapshot;
}

const gpu::PipeControl& Resources::SnapshotOfPipes() const {
  gpu::PipeControl& snapshot = state->host->pipes;
  device::Check(cudaMemcpyAsync(&snapshot, args.workspaces[0] + args.pipes.offset, sizeof(snapshot),
                                cudaMemcpyDefault, stream.get()),
                "reading the pipes' counts");
  Finish("reading the pipes' counts");
  return snapshot;
}

bool Resources::IsIdle(const gpu::Progress& progress) const {
  return progress.eager_blocks == eager_blocks && progress.remap_checks == 0 &&
         std::ranges::all_of(progress.lanes, [](const gpu::LaneState& lane) {
           const bool closed = (lane.ticket & gpu::kTicketClosed) != 0;
           return lane.left == (closed ? lane.closed_at : lane.ticket);
         });
}

void Resources::Close(bool departs) const {
  device::Check(gpu::LaunchClose(args, departs, stream.get()), "closing the workspace");
  Finish("closing the workspace");
}

void Retire(std::unique_ptr<Resources> resources) noexcept {
  constexpr auto kMoment = 250ms;
  try {
    std::packaged_task<void(Resources*)> task(ReleaseWhenIdle);
    const std::future<void> released = task.get_future();
    // If no thread can be made, the memory is lost, which is better than a kernel losing it.
    std::thread thread(std::move(task), resources.release());
    if (released.wait_for(kMoment) == std::future_status::ready) {
      thread.join();
    } else {
      thread.detach();
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace allfold::cuda
