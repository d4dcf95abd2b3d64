#include "core/backends/cuda/backend.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>
#include <string>
#include <thread>
#include <tuple>
#include <utility>

#include "core/backends/cuda/connect.h"
#include "core/backends/cuda/launches.h"
#include "core/backends/cuda/referee.h"
#include "core/backends/cuda/registry.h"
#include "core/backends/cuda/resources.h"
#include "core/call/message.h"
#include "core/device/capture.h"
#include "core/device/runtime.h"
#include "core/routing/switch_points.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/local.h"

namespace allfold::cuda {
namespace {

struct Retirement {
  void operator()(Resources* resources) const { Retire(std::unique_ptr<Resources>(resources)); }
};

Resources* MakeResources(int device) {
  device::Check(gpu::LoadKernels(), "loading the kernels");
  return new Resources(device);
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const BackendContext& context)
      : context_(context),
        resources_(MakeResources(context.settings.device)),
        status_(resources_->state->host->status),
        referee_(status_, context.settings.timeout),
        registry_(context, *resources_, [this](auto patience) { return Drain(patience); }),
        abort_kernels_(context.health,
                       [this](const Error&) { std::atomic_ref(status_.abort).store(1); }) {}

  void Start() override {
    Connect(context_, *resources_);
    registry_.Restore();
  }

  void Stop() override {
    Drain();
    resources_->Close();
    Drain();
    if (std::exchange(resources_->connected, false)) CheckAllReceived();
    registry_.Reset();
    if (resources_->workspaces) resources_->workspaces->Unmap();
    // A workspace returns to the device only when every rank has unmapped it.
    context_.channel.Barrier("releasing the workspaces");
  }

  void Run(const Call& call, Algorithm algorithm) override {
    try {
      if (call.captured) graph_tie_.Tie(call.stream, resources_->state);
      call.messages.empty() ? Enqueue(call, algorithm) : EnqueueBatch(call);
    } catch (const Error& error) {
      // The peers may have launched, and would wait for this rank in vain.
      if (call.captured) throw;
      throw Error(context_.health.Fail(Blame(rank(), error)));
    }
  }

  void OrderBefore(uintptr_t stream) override {
    device::Check(
        ended_with_event_
            ? cudaStreamWaitEvent(device::AsStream(stream), resources_->event.get())
            : gpu::LaunchGate(resources_->args, resources_->eager_blocks, device::AsStream(stream)),
        "ordering two streams");
  }

  uintptr_t SideStream() override {
    if (!resources_->side_stream) resources_->side_stream = device::NewStream();
    return reinterpret_cast<uintptr_t>(resources_->side_stream.get());
  }

  void Poll() override {
    referee_.AnswerIfAsked();
    const auto fault = static_cast<gpu::Fault>(std::atomic_ref(status_.fault).load());
    if (fault == gpu::Fault::kNone || context_.health.failed()) return;
    context_.health.Fail(ErrorIn(fault, status_, resources_->args, context_.settings.timeout));
  }

  std::optional<std::chrono::milliseconds> Tick() override {
    Poll();
    return referee_.Tick();
  }

  bool TakeStoppedReplay() override {
    const std::atomic_ref replays(status_.closed_replays);
    return replays.load() != 0 && replays.exchange(0) != 0;
  }

  std::chrono::nanoseconds WaitTime(int peer) override {
    return std::chrono::nanoseconds(std::atomic_ref(status_.waited[peer]).load());
  }

  uint64_t DirectCalls() override {
    const device::Scope scope(resources_->device);
    uint64_t calls = 0;
    device::Check(cudaMemcpyAsync(&calls, &resources_->state->device->progress.direct_calls,
                                  sizeof(calls), cudaMemcpyDeviceToHost, resources_->stream.get()),
                  "counting direct calls");
    resources_->Finish("counting direct calls");
    return calls;
  }

  Registrar* registrar() override { return &registry_; }
  Allocator* allocator() override { return &registry_; }

 private:
  int rank() const { return resources_->args.rank; }

  // A stream may have only some of the multiprocessors, as in a green context. Asking takes as long
  // as a launch, so the answer is kept while eager calls repeat themselves.
  bool ClusterFits(const Call& call, const gpu::Plan& plan) {
    const std::tuple question(call.stream_id, plan.cluster, plan.threads);
    if (!call.stream_id || question != cluster_question_) {
      device::Check(gpu::ClusterFits(plan, device::AsStream(call.stream), &cluster_fits_),
                    "asking whether a cluster fits");
      cluster_question_ = question;
    }
    return cluster_fits_;
  }

  void Enqueue(const Call& call, Algorithm algorithm) {
    cudaStream_t stream = device::AsStream(call.stream);
    gpu::Args shared = resources_->args;
    const uint64_t bytes = OutputBytes(call.shape, shared.world);
    if (MayGoDirect(call.shape, algorithm, shared)) {
      if (const auto check =
              registry_.Locate(call.input, call.output, bytes, call.captured, shared)) {
        device::Check(gpu::LaunchRemapCheck(shared, *check, stream), "launching a collective");
      }
    }
    const auto fits = [&](const gpu::Plan& plan) { return ClusterFits(call, plan); };
    bool peers_are_running = false;
    ForEachLaunch(call, algorithm, shared, fits, [&](const gpu::Plan& plan, const gpu::Args& args) {
      const bool on_lanes = plan.variant.kernel != gpu::Kernel::kAddRmsNorm;
      // Started early, more blocks than lanes could keep a peer that shares the GPU from running.
      const bool dependent = context_.settings.dependent_launch &&
                             resources_->has_hopper_features &&
                             (plan.blocks <= args.layout.lanes || peers_are_running);
      peers_are_running = plan.variant.kernel == gpu::Kernel::kChunked;  // See chunked.h.
      device::Check(gpu::Launch(plan, args, dependent, stream), "launching a collective");
      if (call.captured) return;
      // A kernel on the lanes counts its blocks as they finish, which saves an event for each call.
      ended_with_event_ = !on_lanes;
      if (on_lanes) {
        resources_->eager_blocks += plan.blocks;
      } else {
        device::Check(cudaEventRecord(resources_->event.get(), stream), "recording an event");
      }
    });
  }

  void EnqueueBatch(const Call& call) {
    static_assert(gpu::kMaxParcels == kMaxCudaMessages);
    gpu::BatchArgs args = {resources_->args, {}, {}};
    const uint32_t blocks = DescribeBatch(call, args);
    device::Check(gpu::LaunchBatch(args, blocks, device::AsStream(call.stream)),
                  "launching messages");
    if (call.captured) return;
    ended_with_event_ = false;
    resources_->eager_blocks += blocks;
  }

  // What is in a pipe would be lost, and its receive would get the next message. Collective.
  void CheckAllReceived() {
    context_.channel.Barrier("finishing messages");
    const gpu::PipeControl& pipes = resources_->SnapshotOfPipes();
    for (int peer = 0; peer < resources_->args.world; ++peer) {
      if (pipes.posted[peer] == pipes.received[peer]) continue;
      throw Error(context_.health.Fail(UnreceivedError(peer, rank())));
    }
  }

  // Waits until the eager calls have finished and no replay is seen to be running. Throws the
  // communicator's failure, and fails it if the kernels are held up for longer than the timeout.
  // With `patience`, it returns false after that long.
  bool Drain(std::optional<std::chrono::milliseconds> patience = std::nullopt) {
    constexpr std::chrono::microseconds kPause(100);
    constexpr std::chrono::seconds kGrace(1);  // A waiting kernel can name the rank at fault.
    const Settings& settings = context_.settings;
    Stopwatch stopwatch(kPause);
    for (std::optional<uint32_t> idle_at;;) {
      const gpu::Progress& progress = resources_->Snapshot();
      Poll();
      context_.health.Check();
      // Every call uses a first lane, whose `left` moves on between the kernels of a replay.
      const uint32_t left = progress.lanes[0].left + progress.lanes[gpu::kMaxLanes].left;
      const bool idle = resources_->IsIdle(progress);
      if (idle && idle_at == left) return true;
      idle_at = idle ? std::optional(left) : std::nullopt;
      if (idle) continue;
      if (patience && stopwatch.Elapsed() > *patience) return false;
      if (settings.interrupted && settings.interrupted()) {
        context_.health.Fail(InterruptedError(rank()));
      } else if (stopwatch.Elapsed() - kGrace > settings.timeout) {
        context_.health.Fail(TimeoutError(rank(), rank(), settings.timeout));
      }
      std::this_thread::sleep_for(kPause);
    }
  }

  BackendContext context_;
  std::unique_ptr<Resources, Retirement> resources_;
  gpu::Status& status_;
  Referee referee_;
  Registry registry_;
  Health::Subscription abort_kernels_;
  bool ended_with_event_ = false;
  device::GraphTie graph_tie_;
  std::tuple<std::optional<uint64_t>, uint32_t, uint32_t> cluster_question_;
  bool cluster_fits_ = false;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(const BackendContext& context) {
  return std::make_unique<CudaBackend>(context);
}

}  // namespace allfold::cuda
