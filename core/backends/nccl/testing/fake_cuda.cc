#include "core/backends/nccl/testing/fake_cuda.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <utility>
#include <vector>

#include "core/backends/nccl/kernels.h"
#include "kernels/cuda/local.h"
#include "tests/support/reference.h"

namespace {

using allfold::reference::Bytes;

std::atomic<int> live = 0;
thread_local std::vector<std::pair<cudaHostFn_t, void*>> user_objects;
thread_local uint64_t capture_id = 1;

template <typename T>
cudaError_t Make(T** handle, size_t bytes = 1) {
  *handle = static_cast<T*>(::operator new(bytes));
  ++live;
  return cudaSuccess;
}

cudaError_t Drop(void* handle) {
  ::operator delete(handle);
  --live;
  return cudaSuccess;
}

Bytes Read(const void* data, uint64_t offset, uint64_t bytes) {
  const uint8_t* begin = static_cast<const uint8_t*>(data) + offset;
  return {begin, begin + bytes};
}

}  // namespace

// NOLINTBEGIN(readability-*,google-runtime-int): the signatures are CUDA's.
cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaMalloc(void** memory, size_t bytes) { return Make(memory, bytes); }
cudaError_t cudaFree(void* memory) { return Drop(memory); }
cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t) {
  std::memset(memory, value, bytes);
  return cudaSuccess;
}
cudaError_t cudaHostRegister(void*, size_t, unsigned) {
  ++live;
  return cudaSuccess;
}
cudaError_t cudaHostUnregister(void*) { return Drop(nullptr); }
cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) {
  *device = host;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return Make(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return Drop(stream); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return Make(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return Drop(event); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
#if CUDART_VERSION < 13000
#undef cudaStreamGetCaptureInfo
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#endif
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* state,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  *graph = reinterpret_cast<cudaGraph_t>(&capture_id);
  *state = cudaStreamCaptureStatusActive;
  *id = capture_id;
  return cudaSuccess;
}
cudaError_t cudaUserObjectCreate(cudaUserObject_t*, void* data, cudaHostFn_t destroy, unsigned,
                                 unsigned) {
  user_objects.emplace_back(destroy, data);
  return cudaSuccess;
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) {
  return cudaSuccess;
}
// NOLINTEND(readability-*,google-runtime-int)

namespace allfold::gpu {

cudaError_t LoadKernels() { return cudaSuccess; }

cudaError_t LaunchReduceParts(const void* parts, uint64_t stride, int part_count, uint64_t count,
                              DType dtype, ReduceOp op, void* output, cudaStream_t /*stream*/) {
  std::vector<Bytes> inputs(part_count);
  for (int i = 0; i < part_count; ++i) inputs[i] = Read(parts, i * stride, count * SizeOf(dtype));
  std::ranges::copy(reference::Reduce(inputs, static_cast<reference::Type>(dtype),
                                      static_cast<reference::Op>(op)),
                    static_cast<uint8_t*>(output));
  return cudaSuccess;
}

cudaError_t LaunchAddRmsNorm(void* values, uint64_t rows, uint32_t hidden_size, DType dtype,
                             const NormForm& /*form*/, const NormOperands& operands,
                             cudaStream_t /*stream*/) {
  const uint64_t row = hidden_size * SizeOf(dtype);
  const reference::Normed normed = reference::AddRmsNorm(
      Read(values, 0, rows * row), Read(operands.residual, 0, rows * row),
      Read(operands.weight, 0, row), static_cast<reference::Type>(dtype), operands.epsilon);
  std::ranges::copy(normed.output, static_cast<uint8_t*>(values));
  std::ranges::copy(normed.residual, static_cast<uint8_t*>(operands.residual_output));
  return cudaSuccess;
}

cudaError_t LaunchPoisonIf(const uint32_t* failed, void* output, uint64_t bytes,
                           cudaStream_t /*stream*/) {
  if (*reinterpret_cast<const std::atomic<uint32_t>*>(failed) != 0) std::memset(output, -1, bytes);
  return cudaSuccess;
}

}  // namespace allfold::gpu

namespace allfold::nccl {

cudaError_t LoadOwnKernels() { return cudaSuccess; }

cudaError_t LaunchCount(uint64_t* count, uint64_t* mirror, Notes* notes, int32_t awaited,
                        cudaStream_t /*stream*/) {
  std::atomic_ref(notes->awaited).store(awaited);
  std::atomic_ref(*mirror).store(++*count);
  return cudaSuccess;
}

cudaError_t LaunchPutSignature(Signature signature, Signature* place, cudaStream_t /*stream*/) {
  *place = signature;
  return cudaSuccess;
}

cudaError_t LaunchCompare(const Signature* sent, Signature expected, int32_t sender, Notes* notes,
                          cudaStream_t /*stream*/) {
  const std::atomic_ref failed(notes->failed);
  if (expected.AgreesWith(*sent) || failed != 0) return cudaSuccess;
  notes->sender = sender;
  notes->sent = *sent;
  notes->expected = expected;
  std::atomic_ref(notes->mismatched).store(1);
  while (failed == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return cudaSuccess;
}

cudaError_t LaunchJoinColumns(const void* parts, uint64_t stride, int part_count, uint64_t rows,
                              uint64_t row_bytes, void* output, cudaStream_t /*stream*/) {
  auto* next = static_cast<uint8_t*>(output);
  for (uint64_t row = 0; row < rows; ++row) {
    for (int part = 0; part < part_count; ++part) {
      next = std::ranges::copy(Read(parts, part * stride + row * row_bytes, row_bytes), next).out;
    }
  }
  return cudaSuccess;
}

int fake::LiveCudaObjects() { return live; }

void fake::DestroyGraph() {
  for (const auto& [destroy, data] : std::exchange(user_objects, {})) destroy(data);
  ++capture_id;
}

}  // namespace allfold::nccl
