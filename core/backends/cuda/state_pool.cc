#include "core/backends/cuda/state_pool.h"

#include <map>
#include <mutex>
#include <vector>

#include "core/device/runtime.h"

namespace allfold::cuda {
namespace {

// The driver hands out device memory in pages of this size anyway.
constexpr size_t kBlocksPerSlab = (size_t{2} << 20) / sizeof(gpu::State);

using ContextId = unsigned long long;  // NOLINT(google-runtime-int): the driver's type.

class Pool {
 public:
  // Never destroyed: a graph may give back its block while the process exits.
  static Pool& Get() {
    static Pool* const kPool = new Pool;
    return *kPool;
  }

  StateBlock Take(ContextId context) {
    const std::scoped_lock growing(growth_mutex_);
    if (IsEmpty(context)) Grow(context);
    const std::scoped_lock lock(mutex_);
    const StateBlock block = free_[context].back();
    free_[context].pop_back();
    return block;
  }

  // Runs on the driver's own thread too, so mutex_ is never held during a CUDA call.
  void Give(ContextId context, const StateBlock& block) {
    const std::scoped_lock lock(mutex_);
    free_[context].push_back(block);
  }

 private:
  bool IsEmpty(ContextId context) {
    const std::scoped_lock lock(mutex_);
    return free_[context].empty();
  }

  void Grow(ContextId context) {
    void* device = nullptr;
    void* host = nullptr;
    device::Check(cudaMalloc(&device, kBlocksPerSlab * sizeof(gpu::State)), "allocating state");
    const cudaError_t pinned =
        cudaHostAlloc(&host, kBlocksPerSlab * sizeof(HostState), cudaHostAllocMapped);
    if (pinned != cudaSuccess) (void)cudaFree(device);
    device::Check(pinned, "allocating pinned state");
    for (size_t i = 0; i < kBlocksPerSlab; ++i) {
      Give(context, {static_cast<gpu::State*>(device) + i, static_cast<HostState*>(host) + i});
    }
  }

  std::mutex growth_mutex_;
  std::mutex mutex_;
  // By context and not by device, since cudaDeviceReset takes the memory away.
  std::map<ContextId, std::vector<StateBlock>> free_;
};

}  // namespace

std::shared_ptr<const StateBlock> AcquireState() {
  ContextId context = 0;
  device::Check(ALLFOLD_DRIVER(cuCtxGetId)(nullptr, &context), "identifying the CUDA context");
  return {new StateBlock(Pool::Get().Take(context)), [context](const StateBlock* block) {
            Pool::Get().Give(context, *block);
            delete block;
          }};
}

}  // namespace allfold::cuda
