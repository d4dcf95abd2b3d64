// Keeps a communicator's work on a GPU in the order in which the host gave it, whichever streams,
// graphs and back ends it takes. Ranks pair calls by that order alone.
//
// - An eager call on another stream than the previous one waits for it, by the back end's means.
// - A captured call follows the previous call of its capture, on whichever branch that was.
// - A graph waits for one event at its start and records it after its last call. CUDA binds such a
//   wait to the latest record when the graph is launched, so replays run in the order of launching.
//   While any graph lives, eager calls wait for the event and record it too.
#ifndef ALLFOLD_CORE_COMM_STREAM_ORDER_H_
#define ALLFOLD_CORE_COMM_STREAM_ORDER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "core/comm/lifecycle.h"
#include "core/device/capture.h"

namespace allfold {

// Not thread-safe. The device is current.
class StreamOrder {
 public:
  explicit StreamOrder(const Lifecycle& lifecycle) : lifecycle_(lifecycle) {}

  void Run(Backend& backend, Call& call, Algorithm algorithm) {
    call.captured ? RunCaptured(backend, call, algorithm) : RunEagerly(backend, call, algorithm);
  }

  // Once all eager calls have finished.
  void Reset() { backend_ = nullptr; }

 private:
  struct Graph {
    std::weak_ptr<const void> alive;
    bool ordered = false;
    device::Capture::Nodes last_call;
    cudaGraphNode_t record = nullptr;
  };

  void RunEagerly(Backend& backend, Call& call, Algorithm algorithm);
  void RunCaptured(Backend& backend, const Call& call, Algorithm algorithm);
  Graph Adopt(const device::Capture& capture);

  const Lifecycle& lifecycle_;
  Backend* backend_ = nullptr;  // Of the latest eager call, if it may be unfinished.
  std::optional<uint64_t> stream_id_;
  std::map<uint64_t, Graph> graphs_;  // By capture.
  // Each ordered graph holds a copy. Null until the first, and from the eager call after the last.
  std::shared_ptr<CUevent_st> event_;
};

}  // namespace allfold

#endif  // ALLFOLD_CORE_COMM_STREAM_ORDER_H_
