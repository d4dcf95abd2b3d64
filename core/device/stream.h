// CUDA streams and graphs.
#ifndef ALLFOLD_CORE_DEVICE_STREAM_H_
#define ALLFOLD_CORE_DEVICE_STREAM_H_

#include <cstdint>
#include <memory>
#include <optional>

struct CUgraphExec_st;
struct CUstream_st;

namespace allfold::device {

// These four need the stream's device to be current.
bool IsCapturing(uintptr_t stream);
// Throws kInvalidState: waiting for a stream would invalidate its capture.
void CheckNotCapturing(uintptr_t stream);
// The stream is not being captured.
bool IsIdle(uintptr_t stream);
// Unlike a handle it is never reused, and tells the threads' default streams apart. Nothing if the
// driver will not say. The stream is not being captured.
std::optional<uint64_t> StreamId(uintptr_t stream);

class Graph {
 public:
  Graph(int device, CUgraphExec_st* graph) : device_(device), graph_(graph) {}
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  void Launch(uintptr_t stream);

 private:
  int device_;
  CUgraphExec_st* graph_;
};

class Stream {
 public:
  explicit Stream(int device);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  uintptr_t handle() const { return reinterpret_cast<uintptr_t>(stream_); }

  void Wait() const;
  void BeginCapture();
  std::unique_ptr<Graph> EndCapture();

 private:
  int device_;
  CUstream_st* stream_ = nullptr;
};

}  // namespace allfold::device

#endif  // ALLFOLD_CORE_DEVICE_STREAM_H_
