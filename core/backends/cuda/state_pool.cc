#include "core/backends/cuda/state_pool.h"

#include <array>
#include <map>
#include <mutex>
#include <tuple>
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
    // It shares no page, of any size, with other memory.
    struct alignas(65536) HostSlab {
      std::array<HostState, kBlocksPerSlab> states;
    };
    auto host = std::make_unique<HostSlab>();
    device::Check(cudaHostRegister(host.get(), sizeof(HostSlab), cudaHostRegisterMapped),
                  "pinning state");
    device::Owned<void, cudaHostUnregister> pinned(host.get());
    void* mapped = nullptr;
    void* device = nullptr;
    device::Check(cudaHostGetDevicePointer(&mapped, host.get(), 0), "mapping state");
    device::Check(cudaMalloc(&device, kBlocksPerSlab * sizeof(gpu::State)), "allocating state");
    std::ignore = pinned.release();
    HostState* const states = host.release()->states.data();
    for (size_t i = 0; i < kBlocksPerSlab; ++i) {
      Give(context,
           {static_cast<gpu::State*>(device) + i, states + i, static_cast<HostState*>(mapped) + i});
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
