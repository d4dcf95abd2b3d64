// Using CUDA as a guest: the thread's device and its captures belong to the caller.
#ifndef ALLFOLD_CORE_DEVICE_RUNTIME_H_
#define ALLFOLD_CORE_DEVICE_RUNTIME_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>

// Calls a driver function, which each place of use looks up once. libcuda is never linked.
#define ALLFOLD_DRIVER(name)                                                           \
  ([] {                                                                                \
    static const auto kFunction =                                                      \
        reinterpret_cast<decltype(&(name))>(::allfold::device::DriverFunction(#name)); \
    return kFunction;                                                                  \
  }())

namespace allfold::device {

[[noreturn]] void Throw(cudaError_t status, const char* doing);

// Throws kCuda or kOutOfMemory, with CUDA's own text, unless `status` is success.
inline void Check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) Throw(status, doing);
}

// The driver's and the runtime's errors have the same numbers.
inline void Check(CUresult status, const char* doing) {
  Check(static_cast<cudaError_t>(status), doing);
}

inline cudaStream_t AsStream(uintptr_t stream) { return reinterpret_cast<cudaStream_t>(stream); }

template <auto kRelease>
struct Releaser {
  void operator()(auto* handle) const { (void)kRelease(handle); }
};

// Owns a CUDA handle that `kRelease` gives back.
template <typename T, auto kRelease>
using Owned = std::unique_ptr<T, Releaser<kRelease>>;

using OwnedStream = Owned<CUstream_st, cudaStreamDestroy>;

// On the current device. It does not synchronise with the default stream.
OwnedStream NewStream();

// The device of the thread's context, or 0 if it has none.
int Current();

// Makes a device current. It restores the thread's context, which may be none, and not its device:
// cudaSetDevice(0) would create a context on a GPU that the caller never used.
class Guard {
 public:
  explicit Guard(int device);
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  ~Guard();

 private:
  CUcontext previous_ = nullptr;
  CUresult (*restore_)(CUcontext) = nullptr;  // Null if the device was current already.
};

// While it lives, this thread's calls neither fail under nor invalidate another stream's capture.
class RelaxedCapture {
 public:
  RelaxedCapture() : exchanged_(cudaThreadExchangeStreamCaptureMode(&mode_) == cudaSuccess) {}
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() {
    if (exchanged_) (void)cudaThreadExchangeStreamCaptureMode(&mode_);
  }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  bool exchanged_;
};

// Both of the above, as nearly every use needs them. Does nothing for a negative device, the CPU.
class Scope {
 public:
  explicit Scope(int device) {
    if (device < 0) return;
    guard_.emplace(device);
    relaxed_.emplace();
  }

 private:
  std::optional<Guard> guard_;
  std::optional<RelaxedCapture> relaxed_;
};

// Runs `release` in a Scope, for destructors. It does not run where CUDA has gone, as at exit, or
// has failed for good; the resource has then gone with the context.
template <typename Release>
void ReleaseOn(int device, const Release& release) noexcept {
  try {
    const Scope scope(device);
    release();
  } catch (const std::exception&) {
    return;
  }
}

// A driver function, named without "_v2" and with the signature that it had in CUDA 12.0. Stream 0
// means the legacy stream to it. Throws if there is no such function. Slow: keep the result.
void* DriverFunction(const char* name);

struct Allocation {
  uintptr_t base = 0;
  size_t size = 0;
  uint64_t id = 0;  // Never reused in a process.
  int device = 0;
  bool legacy_ipc = false;  // Whether cudaIpcGetMemHandle takes it.
  bool managed = false;
};

// The device or managed allocation that holds `pointer`. Nothing for host memory, pinned or not.
std::optional<Allocation> FindAllocation(const void* pointer);

}  // namespace allfold::device

#endif  // ALLFOLD_CORE_DEVICE_RUNTIME_H_
