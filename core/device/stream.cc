#include "core/device/stream.h"

#include "core/base/error.h"
#include "core/device/devices.h"
#include "core/device/runtime.h"

namespace allfold::device {
namespace {

// The runtime keeps each status but success for the next cudaGetLastError, which a launch may use.
void Forget() { (void)cudaGetLastError(); }

}  // namespace

bool IsCapturing(uintptr_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  Check(cudaStreamIsCapturing(AsStream(stream), &status), "examining the stream");
  return status != cudaStreamCaptureStatusNone;
}

void CheckNotCapturing(uintptr_t stream) {
  if (!IsCapturing(stream)) return;
  throw Error(ErrorCode::kInvalidState, "the stream is being captured; end the capture first");
}

bool IsIdle(uintptr_t stream) {
  const cudaError_t status = cudaStreamQuery(AsStream(stream));
  if (status == cudaErrorNotReady) {
    Forget();
    return false;
  }
  Check(status, "waiting for the stream");
  return true;
}

std::optional<uint64_t> StreamId(uintptr_t stream) {
  unsigned long long id = 0;
  if (cudaStreamGetId(AsStream(stream), &id) == cudaSuccess) return id;
  Forget();
  return std::nullopt;
}

Graph::~Graph() {
  ReleaseOn(device_, [&] { Check(cudaGraphExecDestroy(graph_), "releasing a graph"); });
}

void Graph::Launch(uintptr_t stream) {
  const Scope scope(device_);
  Check(cudaGraphLaunch(graph_, AsStream(stream)), "launching a graph");
}

Stream::Stream(int device) : device_(device) {
  CheckOrdinal(device);
  const Scope scope(device_);
  Check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "making a stream");
}

Stream::~Stream() {
  ReleaseOn(device_, [&] {
    cudaGraph_t graph = nullptr;
    if (IsCapturing(handle()) && cudaStreamEndCapture(stream_, &graph) == cudaSuccess) {
      (void)cudaGraphDestroy(graph);
    }
    (void)cudaStreamDestroy(stream_);
    Forget();
  });
}

void Stream::Wait() const {
  const Scope scope(device_);
  CheckNotCapturing(handle());
  Check(cudaStreamSynchronize(stream_), "waiting for the stream");
}

void Stream::BeginCapture() {
  const Scope scope(device_);
  CheckNotCapturing(handle());
  // Only a relaxed capture may end on another thread.
  Check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed), "beginning a capture");
}

std::unique_ptr<Graph> Stream::EndCapture() {
  const Scope scope(device_);
  if (!IsCapturing(handle()))
    throw Error(ErrorCode::kInvalidState, "the stream is not being captured");
  cudaGraph_t recording = nullptr;
  Check(cudaStreamEndCapture(stream_, &recording), "ending a capture");
  cudaGraphExec_t executable = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&executable, recording, 0);
  (void)cudaGraphDestroy(recording);
  Check(status, "instantiating a graph");
  auto graph = std::make_unique<Graph>(device_, executable);
  // Otherwise the first launch sets the graph up, while the peers' kernels wait for it.
  Check(cudaGraphUpload(executable, stream_), "uploading a graph");
  return graph;
}

}  // namespace allfold::device
