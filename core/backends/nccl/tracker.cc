#include "core/backends/nccl/tracker.h"

#include "core/backends/nccl/kernels.h"
#include "core/device/runtime.h"
#include "kernels/cuda/local.h"

namespace allfold::nccl {

using device::Check;

Tracker::Tracker(cudaStream_t stream) {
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
  Check(Count(kStarted, stream), "launching a collective");
  if (!call.captured) ++eager_calls_;
}

cudaError_t Tracker::End(const Call& call, int world_size) {
  cudaStream_t stream = device::AsStream(call.stream);
  const uint64_t bytes = Is<kNanFilled>(call.shape.dtype) ? OutputBytes(call.shape, world_size) : 0;
  for (void* output : {call.output, call.residual_output}) {
    if (output == nullptr || bytes == 0) continue;
    const cudaError_t status = gpu::LaunchPoisonIf(
        reinterpret_cast<const uint32_t*>(&device_page_->failed), output, bytes, stream);
    if (status != cudaSuccess) return status;
  }
  const cudaError_t status = Count(call.captured ? kReplayedDone : kEagerDone, stream);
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

cudaError_t Tracker::Count(Counter counter, cudaStream_t stream) {
  return LaunchCount(counts_.get() + counter,
                     reinterpret_cast<uint64_t*>(&device_page_->counts[counter]), stream);
}

}  // namespace allfold::nccl
