// The allocations of this rank that its peers have mapped.
//
// A call names its buffers by an entry of the device's table of regions and the key of their
// allocation, which CUDA never reuses. The kernel offers them to its peers only while the entry has
// that key. So a captured call starts staged, turns direct when its scope ends, and is staged again
// after a clear, and neither a reused entry nor a reused address can mislead it.
#ifndef ALLFOLD_CORE_BACKENDS_CUDA_REGISTRY_H_
#define ALLFOLD_CORE_BACKENDS_CUDA_REGISTRY_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/backends/backend.h"
#include "core/backends/cuda/resources.h"
#include "core/device/runtime.h"

namespace allfold::cuda {

class Registry final : public Registrar {
 public:
  // `drain` waits for this rank's kernels.
  Registry(const BackendContext& context, Resources& resources, std::function<void()> drain);

  // Where a call's buffer is. Records it if the call is being captured in a scope.
  gpu::RegionRef Locate(const void* data, bool captured);

  // Forgets everything. No kernel is running, and none can start.
  void Reset();

  void BeginScope() override { in_scope_ = true; }
  void EndScope() override;
  void CancelScope() override;
  void ClearScopes() override;
  void Register(const void* data, size_t size) override;
  void Unregister(const void* data) override;
  uint64_t DirectCalls() override;

 private:
  struct Entry {
    uint32_t index = 0;
    uintptr_t base = 0;
    bool offered = false;  // Peers may have it mapped.
    bool in_open_scope = false;
    bool in_ended_scope = false;
    int registrations = 0;
  };

  // What a peer needs to map an allocation.
  struct Offer {
    uint64_t key;
    uint64_t base;
    cudaIpcMemHandle_t handle;
  };

  // Null if the memory cannot be shared or the table is full.
  Entry* FindOrAdd(const device::Allocation& allocation);
  // Collective. Offers the entries that are held and new. False if a peer cancelled its scope.
  bool Share(const char* topic);
  uint64_t Import(int peer, const Offer& offer);
  // Collective. Takes back the entries that nothing holds any more.
  void Withdraw(const char* topic);
  void LeaveScope(bool keep);
  void WriteKey(uint32_t index, uint64_t key) const;
  void WriteRegion(uint32_t index, const gpu::Region& region, size_t bytes) const;

  BackendContext context_;
  Resources& resources_;
  std::function<void()> drain_;
  bool in_scope_ = false;
  std::map<uint64_t, Entry> entries_;  // By key.
  std::vector<uint32_t> free_indices_;
  std::multimap<const void*, uint64_t> registered_;  // The key of each registered buffer.
};

}  // namespace allfold::cuda

#endif  // ALLFOLD_CORE_BACKENDS_CUDA_REGISTRY_H_
