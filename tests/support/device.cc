#include "tests/support/device.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/support/board.h"
#include "tests/support/check.h"
#include "tests/support/device_kernels.h"

#if CUDART_VERSION < 13000
#undef cudaStreamGetCaptureInfo
#define cudaGraphAddNode cudaGraphAddNode_v2
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#endif

namespace allfold::multirank {
namespace {

void Cuda(cudaError_t status, Where where = Where::current()) {
  if (status != cudaSuccess) Fail(Text("CUDA: ", cudaGetErrorName(status)), where);
}

template <typename Function, typename... Arguments>
void Driver(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
  auto* function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function == nullptr) Fail(Text("the driver lacks ", name));
  if (const CUresult status = function(arguments...); status != CUDA_SUCCESS) {
    Fail(Text(name, " returned ", status));
  }
}

// They cannot be exported.
CUdeviceptr MapPages(int device, size_t bytes) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device;
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle pages = 0;
  CUdeviceptr address = 0;
  Driver<decltype(cuMemCreate)>("cuMemCreate", &pages, bytes, &properties, 0);
  Driver<decltype(cuMemAddressReserve)>("cuMemAddressReserve", &address, bytes, 0, 0, 0);
  Driver<decltype(cuMemMap)>("cuMemMap", address, bytes, 0, pages, 0);
  Driver<decltype(cuMemRelease)>("cuMemRelease", pages);
  Driver<decltype(cuMemSetAccess)>("cuMemSetAccess", address, bytes, &access, 1);
  return address;
}

void Submit(const Transfer& transfer, cudaStream_t stream) {
  if (stream != nullptr) return Cuda(LaunchTransfer(transfer, stream));
  if (transfer.delay_ns != 0) Sleep(1e-9 * static_cast<double>(transfer.delay_ns));
  if (transfer.bytes == 0) return;
  if (transfer.from == nullptr) {
    std::memset(transfer.to, transfer.fill, transfer.bytes);
  } else {
    std::memcpy(transfer.to, transfer.from, transfer.bytes);
  }
}

}  // namespace

void UseDevice(int device) {
  if (device != ALLFOLD_DEVICE_CPU) Cuda(cudaSetDevice(device));
}

int64_t GpuBytesInUse() {
  size_t available = 0;
  size_t total = 0;
  Cuda(cudaMemGetInfo(&available, &total));
  return static_cast<int64_t>(total - available);
}

Stream::Stream(int device) {
  if (device == ALLFOLD_DEVICE_CPU) return;
  UseDevice(device);
  Cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  Delay(0);  // Loads the kernel.
  Drain();
}

Stream::Stream(int device, int multiprocessors) {
  CUdevResource all{};
  CUdevResource part{};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx context = nullptr;
  unsigned parts = 1;
  Driver<decltype(cuDeviceGetDevResource)>("cuDeviceGetDevResource", device, &all,
                                           CU_DEV_RESOURCE_TYPE_SM);
  Driver<decltype(cuDevSmResourceSplitByCount)>(
      "cuDevSmResourceSplitByCount", &part, &parts, &all, nullptr,
      CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, multiprocessors);
  Driver<decltype(cuDevResourceGenerateDesc)>("cuDevResourceGenerateDesc", &description, &part, 1);
  Driver<decltype(cuGreenCtxCreate)>("cuGreenCtxCreate", &context, description, device,
                                     CU_GREEN_CTX_DEFAULT_STREAM);
  Driver<decltype(cuGreenCtxStreamCreate)>("cuGreenCtxStreamCreate", &stream_, context,
                                           CU_STREAM_NON_BLOCKING, 0);
  free_context_ = [context] { Driver<decltype(cuGreenCtxDestroy)>("cuGreenCtxDestroy", context); };
}

Stream::~Stream() {
  if (stream_ != nullptr) Cuda(cudaStreamDestroy(stream_));
  if (free_context_) free_context_();
}

void Stream::Copy(uint8_t* to, const uint8_t* from, size_t bytes) const {
  Submit({.to = to, .from = from, .bytes = bytes}, stream_);
}

void Stream::CopyLate(uint8_t* to, const uint8_t* from, size_t bytes) const {
  Submit({.to = to, .from = from, .bytes = bytes, .delay_ns = 100'000, .release_dependents = true},
         stream_);
}

void Stream::Fill(uint8_t* to, uint8_t value, size_t bytes) const {
  Submit({.to = to, .bytes = bytes, .fill = value}, stream_);
}

void Stream::Delay(int microseconds) const {
  Submit({.delay_ns = 1000 * static_cast<uint64_t>(microseconds)}, stream_);
}

void Stream::Drain() const {
  if (stream_ != nullptr) Cuda(cudaStreamSynchronize(stream_));
}

void Stream::Follow(const Stream& other) const {
  cudaEvent_t event = nullptr;
  Cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  Cuda(cudaEventRecord(event, other.cuda()));
  Cuda(cudaStreamWaitEvent(stream_, event));
  Cuda(cudaEventDestroy(event));
}

Memory::Memory(int device, const Stream& stream, size_t bytes, MemoryKind kind)
    : size_(WholePages(bytes)) {
  if (device == ALLFOLD_DEVICE_CPU) {
    AllocateOnCpu();
    return;
  }
  const size_t mirror_size = std::min(size_, kMaxMirror);
  void* data = nullptr;
  void* mirror = nullptr;
  Cuda(cudaHostAlloc(&mirror, mirror_size, cudaHostAllocMapped | cudaHostAllocPortable));
  if (kind == MemoryKind::kMapped) {
    data = reinterpret_cast<void*>(MapPages(device, size_));
  } else if (kind == MemoryKind::kPooled) {
    Cuda(cudaMallocAsync(&data, size_, stream.cuda()));
    stream.Drain();
  } else {
    Cuda(cudaMalloc(&data, size_));
  }
  free_ = [data, mirror, kind, size = size_] {
    Cuda(cudaFreeHost(mirror));
    if (kind != MemoryKind::kMapped) return Cuda(cudaFree(data));
    const auto address = reinterpret_cast<CUdeviceptr>(data);
    Driver<decltype(cuMemUnmap)>("cuMemUnmap", address, size);
    Driver<decltype(cuMemAddressFree)>("cuMemAddressFree", address, size);
  };
  data_ = static_cast<uint8_t*>(data);
  mirror_ = static_cast<uint8_t*>(mirror);
}

ExpandableSegment::ExpandableSegment(int device, size_t pages) : device_(device), handles_(pages) {
  CUdeviceptr address = 0;
  Driver<decltype(cuMemAddressReserve)>("cuMemAddressReserve", &address, 2 * pages * kPageBytes, 0,
                                        0, 0);
  data_ = reinterpret_cast<uint8_t*>(address);
  for (size_t page = 0; page < pages; ++page) Create(page);
}

ExpandableSegment::~ExpandableSegment() {
  for (size_t page = 0; page < handles_.size(); ++page) Release(page);
  Driver<decltype(cuMemAddressFree)>("cuMemAddressFree", reinterpret_cast<CUdeviceptr>(data_),
                                     2 * handles_.size() * kPageBytes);
}

void ExpandableSegment::Replace(size_t page) {
  std::vector<uint8_t> contents(kPageBytes);
  Cuda(cudaMemcpy(contents.data(), data_ + page * kPageBytes, kPageBytes, cudaMemcpyDefault));
  Release(page);
  Create(page);
  Cuda(cudaMemcpy(data_ + page * kPageBytes, contents.data(), kPageBytes, cudaMemcpyDefault));
  Cuda(cudaStreamSynchronize(nullptr));
}

void ExpandableSegment::Swap(size_t page, size_t other) {
  for (const size_t each : {page, other}) {
    Driver<decltype(cuMemUnmap)>(
        "cuMemUnmap", reinterpret_cast<CUdeviceptr>(data_ + each * kPageBytes), kPageBytes);
  }
  std::swap(handles_[page], handles_[other]);
  for (const size_t each : {page, other}) Map(each);
}

void ExpandableSegment::Create(size_t page) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device_};
  Driver<decltype(cuMemCreate)>("cuMemCreate", &handles_[page], kPageBytes, &properties, 0);
  Map(page);
}

void ExpandableSegment::Map(size_t page) {
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device_},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  const auto address = reinterpret_cast<CUdeviceptr>(data_ + page * kPageBytes);
  Driver<decltype(cuMemMap)>("cuMemMap", address, kPageBytes, 0, handles_[page], 0);
  Driver<decltype(cuMemSetAccess)>("cuMemSetAccess", address, kPageBytes, &access, 1);
}

void ExpandableSegment::Release(size_t page) {
  Driver<decltype(cuMemUnmap)>(
      "cuMemUnmap", reinterpret_cast<CUdeviceptr>(data_ + page * kPageBytes), kPageBytes);
  Driver<decltype(cuMemRelease)>("cuMemRelease", handles_[page]);
}

Graph::Graph(const Stream& stream, std::function<void()> work, CaptureMode mode)
    : stream_(stream), work_(std::move(work)) {
  if (stream.cuda() == nullptr) return;
  cudaGraph_t graph = nullptr;
  Cuda(cudaStreamBeginCapture(stream.cuda(), static_cast<cudaStreamCaptureMode>(mode)));
  work_();
  Cuda(cudaStreamEndCapture(stream.cuda(), &graph));
  Cuda(cudaGraphInstantiateWithFlags(&executable_, graph, 0));
  Cuda(cudaGraphDestroy(graph));
  Cuda(cudaGraphUpload(executable_, stream.cuda()));
  stream.Drain();
}

Graph::~Graph() {
  if (executable_ != nullptr) Cuda(cudaGraphExecDestroy(executable_));
}

void Graph::Launch(const Stream& stream) const {
  if (executable_ == nullptr) return work_();
  Cuda(cudaGraphLaunch(executable_, stream.cuda()));
}

void CaptureConditionally(const Stream& outer, const Stream& inner,
                          const std::function<void()>& work) {
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  const cudaGraphNode_t* frontier = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  Cuda(cudaStreamGetCaptureInfo(outer.cuda(), &status, nullptr, &graph, &frontier, &edges, &count));
  cudaGraphNodeParams parameters{};
  parameters.type = cudaGraphNodeTypeConditional;
  parameters.conditional.type = cudaGraphCondTypeIf;
  parameters.conditional.size = 1;
  Cuda(cudaGraphConditionalHandleCreate(&parameters.conditional.handle, graph, 1,
                                        cudaGraphCondAssignDefault));
  cudaGraphNode_t node = nullptr;
  Cuda(cudaGraphAddNode(&node, graph, frontier, edges, count, &parameters));
  Cuda(cudaStreamUpdateCaptureDependencies(outer.cuda(), &node, nullptr, 1,
                                           cudaStreamSetCaptureDependencies));
  cudaGraph_t body = parameters.conditional.phGraph_out[0];
  Cuda(cudaStreamBeginCaptureToGraph(inner.cuda(), body, nullptr, nullptr, 0,
                                     cudaStreamCaptureModeRelaxed));
  work();
  Cuda(cudaStreamEndCapture(inner.cuda(), &body));
}

void WithGraphMemory(const Stream& stream, const std::function<void()>& work) {
  void* memory = nullptr;
  Cuda(cudaMallocAsync(&memory, 1024, stream.cuda()));
  work();
  Cuda(cudaFreeAsync(memory, stream.cuda()));
}

void CaptureInVain(const Stream& stream, const std::function<void()>& work) {
  if (stream.cuda() == nullptr) return;
  cudaGraph_t graph = nullptr;
  Cuda(cudaStreamBeginCapture(stream.cuda(), cudaStreamCaptureModeRelaxed));
  work();
  Require(cudaStreamSynchronize(stream.cuda()) != cudaSuccess, "no waiting in a capture");
  Require(cudaStreamEndCapture(stream.cuda(), &graph) != cudaSuccess, "a spoilt capture");
  static_cast<void>(cudaGetLastError());
}

}  // namespace allfold::multirank
