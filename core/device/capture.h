// Adds to a graph that the caller is capturing, without changing what the caller's own nodes do.
#ifndef ALLFOLD_CORE_DEVICE_CAPTURE_H_
#define ALLFOLD_CORE_DEVICE_CAPTURE_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace allfold::device {

// A stream's capture as it is now. The device is current, and captures are relaxed.
class Capture {
 public:
  using Nodes = std::vector<cudaGraphNode_t>;

  explicit Capture(uintptr_t stream);

  // False once an error has spoilt the capture. Nothing else may then be called.
  bool active() const { return graph_ != nullptr; }
  uint64_t id() const { return id_; }
  // What the stream's next work will follow.
  const Nodes& frontier() const { return frontier_; }

  // Has the graph keep a copy of `held` until it, its copies and their replays are all gone. The
  // copy is released on the driver's own thread.
  void Retain(const std::shared_ptr<const void>& held) const;

  // Makes the stream's next work follow `nodes`. It adds no edge that others imply, since a graph
  // that is a plain chain launches fastest.
  void Follow(const Nodes& nodes) const;

  // False for what may be the body of a conditional node, where CUDA allows no events.
  bool TakesEvents() const;

  // Makes the graph so far, and the stream's next work, wait for the event's latest record before
  // each launch. Anywhere but at the start, such a wait costs over a microsecond.
  void WaitAtStart(cudaEvent_t event) const;

  // Adds a node that records the event and that nothing waits for.
  cudaGraphNode_t AddRecord(cudaEvent_t event) const;

  // Moves such a node from after `before` to after the frontier.
  void MoveToFrontier(cudaGraphNode_t node, const Nodes& before) const;

 private:
  bool FrontierFollows(cudaGraphNode_t node) const;
  void AddToFrontier(cudaGraphNode_t node) const;

  cudaStream_t stream_;
  cudaGraph_t graph_ = nullptr;
  uint64_t id_ = 0;
  Nodes frontier_;
};

// Capture::Retain, once for a run of calls in one capture.
class GraphTie {
 public:
  void Tie(uintptr_t stream, const std::shared_ptr<const void>& held);

 private:
  std::optional<uint64_t> latest_capture_;
};

// An event of the current context, with no unfinished record, that a graph may retain. Launching a
// graph whose event is destroyed crashes, and the driver's thread may not destroy one, so it
// returns to a pool.
std::shared_ptr<CUevent_st> AcquireEvent();

}  // namespace allfold::device

#endif  // ALLFOLD_CORE_DEVICE_CAPTURE_H_
