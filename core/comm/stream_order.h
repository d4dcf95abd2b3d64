// Keeps a communicator's calls on a GPU in the order in which they were made, whichever streams and
// back ends they take. Ranks pair calls by that order alone.
#ifndef ALLFOLD_CORE_COMM_STREAM_ORDER_H_
#define ALLFOLD_CORE_COMM_STREAM_ORDER_H_

#include <cstdint>
#include <optional>

#include "core/backends/backend.h"
#include "core/device/stream.h"

namespace allfold {

// Not thread-safe. The device is current.
class StreamOrder {
 public:
  // Runs `call` after the previous eager call.
  void Run(Backend& backend, const Call& call, Algorithm algorithm) {
    if (call.captured) return backend.Run(call, algorithm);
    const std::optional<uint64_t> stream = device::StreamId(call.stream);
    if (backend_ != nullptr && (!stream || stream != stream_)) backend_->OrderBefore(call.stream);
    backend.Run(call, algorithm);
    backend_ = &backend;
    stream_ = stream;
  }

  // Once all calls have finished.
  void Reset() { backend_ = nullptr; }

 private:
  Backend* backend_ = nullptr;  // Of the latest eager call, if it may be unfinished.
  std::optional<uint64_t> stream_;
};

}  // namespace allfold

#endif  // ALLFOLD_CORE_COMM_STREAM_ORDER_H_
