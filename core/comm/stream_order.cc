#include "core/comm/stream_order.h"

#include "core/device/runtime.h"
#include "core/device/stream.h"

namespace allfold {
namespace {

constexpr const char* kDoing = "ordering calls and graphs";

}  // namespace

void StreamOrder::RunEagerly(Backend& backend, Call& call, Algorithm algorithm) {
  cudaStream_t stream = device::AsStream(call.stream);
  call.stream_id = device::StreamId(call.stream);
  if (event_) {
    device::Check(cudaStreamWaitEvent(stream, event_.get()), kDoing);
    if (event_.use_count() == 1) event_.reset();
  } else if (backend_ != nullptr && (!call.stream_id || call.stream_id != stream_id_)) {
    backend_->OrderBefore(call.stream);
  }
  backend.Run(call, algorithm);
  backend_ = &backend;
  stream_id_ = call.stream_id;
  if (event_) device::Check(cudaEventRecord(event_.get(), stream), kDoing);
}

void StreamOrder::RunCaptured(Backend& backend, const Call& call, Algorithm algorithm) {
  const device::Capture before(call.stream);
  if (!before.active()) return backend.Run(call, algorithm);  // Which reports CUDA's error.
  auto found = graphs_.find(before.id());
  if (found == graphs_.end()) found = graphs_.emplace(before.id(), Adopt(before)).first;
  Graph& graph = found->second;
  before.Follow(graph.last_call);

  backend.Run(call, algorithm);

  const device::Capture after(call.stream);
  if (!after.active()) return;
  if (graph.record != nullptr) {
    after.MoveToFrontier(graph.record, graph.last_call);
  } else if (graph.ordered) {
    graph.record = after.AddRecord(event_.get());
  }
  graph.last_call = after.frontier();
}

StreamOrder::Graph StreamOrder::Adopt(const device::Capture& capture) {
  std::erase_if(graphs_, [](const auto& entry) { return entry.second.alive.expired(); });
  const Settings& settings = lifecycle_.settings();
  const bool ordered = settings.order_graphs && capture.TakesEvents();
  if (settings.order_graphs && !ordered) {
    Log(settings, lifecycle_.rank(), LogLevel::kWarn,
        "calls in or after a conditional node are not ordered with other replays or eager calls; "
        "keep those from overlapping them");
  }
  if (ordered && !event_) {
    std::shared_ptr<CUevent_st> event = device::AcquireEvent();
    if (backend_ != nullptr) {
      const uintptr_t side = backend_->SideStream();
      backend_->OrderBefore(side);
      device::Check(cudaEventRecord(event.get(), device::AsStream(side)), kDoing);
    }
    event_ = std::move(event);
  }
  const auto held = std::make_shared<std::shared_ptr<CUevent_st>>(ordered ? event_ : nullptr);
  capture.Retain(held);
  if (ordered) capture.WaitAtStart(event_.get());
  return {held, ordered, {}};
}

}  // namespace allfold
