#include "core/backends/nccl/tracker.h"

#include "core/backends/nccl/plan.h"
#include "core/call/message.h"
#include "core/device/runtime.h"
#include "kernels/cuda/local.h"

namespace allfold::nccl {

using device::Check;

Tracker::Tracker(cudaStream_t stream) {
  page_->notes.awaited = kAllRanks;
  Check(cudaHostRegister(page_.get(), sizeof(Page), cudaHostRegisterMapped),
        "pinning NCCL's progress counters");
  pinned_.reset(page_.get());
  void* memory = nullptr;
  Check(cudaHostGetDevicePointer(&memory, page_.get(), 0), "mapping NCCL's progress counters");
  device_page_ = static_cast<Page*>(memory);

  Check(cudaMalloc(&memory, sizeof(Page::counts)), "allocating NCCL's progress counters");
  counts_.reset(static_cast<uint64_t*>(memory));
  Check(cudaMemsetAsync(memory, 0, sizeof(Page::counts), stream),
        "clearing NCCL's progress counters");

  cudaEvent_t event = nullptr;
  Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
  last_eager_.reset(event);
}

void Tracker::Begin(const Call& call) {
  cudaStream_t stream = device::AsStream(call.stream);
  if (call.captured) graph_tie_.Tie(call.stream, graphs_);
  Check(Count(call.messages.empty() ? kCollectives : kBatches, AwaitedBy(call), stream),
        "launching a collective");
  if (!call.captured) ++eager_calls_;
}

cudaError_t Tracker::PoisonIfFailed(const Call& call, int world_size) const {
  cudaError_t status = cudaSuccess;
  const auto poison = [&](void* output, uint64_t bytes) {
    if (output == nullptr || status != cudaSuccess) return;
    status =
        gpu::LaunchPoisonIf(&device_notes()->failed, output, bytes, device::AsStream(call.stream));
  };
  ForEachOutput(call, world_size, [&](void* output, uint64_t bytes, DType dtype) {
    if (Is<kNanFilled>(dtype)) poison(output, bytes);
  });
  std::span<std::byte> run;  // Receives that lie side by side take one kernel.
  for (const Message& message : call.messages) {
    if (message.outgoing || !Is<kNanFilled>(message.dtype)) continue;
    if (message.data != run.data() + run.size()) {
      poison(run.data(), run.size());
      run = {message.data, 0};
    }
    run = {run.data(), run.size() + message.bytes};
  }
  poison(run.data(), run.size());
  return status;
}

cudaError_t Tracker::End(const Call& call, int world_size) {
  cudaStream_t stream = device::AsStream(call.stream);
  if (const cudaError_t status = PoisonIfFailed(call, world_size)) return status;
  const cudaError_t status = Count(call.captured ? kReplayedDone : kEagerDone, kAllRanks, stream);
  if (status != cudaSuccess || call.captured) return status;
  return cudaEventRecord(last_eager_.get(), stream);
}

void Tracker::OrderBefore(cudaStream_t stream) {
  Check(cudaStreamWaitEvent(stream, last_eager_.get(), 0), "ordering calls on two streams");
}

void Tracker::WaitForEagerCalls() { (void)cudaEventSynchronize(last_eager_.get()); }

bool Tracker::Idle() const {
  const uint64_t done = finished();  // Read first, so that a call in between looks unfinished.
  return page_->counts[kEagerDone] == eager_calls_ && done == started();
}

std::optional<Error> Tracker::Mismatch(int rank) const {
  Notes& notes = page_->notes;
  if (std::atomic_ref(notes.mismatched).load() == 0) return std::nullopt;
  return MessageMismatchError(notes.sender, notes.sent, rank, notes.expected);
}

uint64_t Tracker::progress() const { return ProgressOf(page_->counts[kCollectives], awaited()); }

cudaError_t Tracker::Count(Counter counter, int awaited, cudaStream_t stream) {
  return LaunchCount(counts_.get() + counter,
                     reinterpret_cast<uint64_t*>(&device_page_->counts[counter]), device_notes(),
                     awaited, stream);
}

}  // namespace allfold::nccl
