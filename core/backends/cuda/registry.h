// The allocations of this rank that its peers have mapped.
//
// A call names its buffers by an entry of the device's table of regions and the key of their
// allocation, which CUDA never reuses. The kernel offers them to its peers only while the entry has
// that key. So a captured call starts staged, turns direct when its scope ends, and is staged again
// after a clear, and neither a reused entry nor a reused address can mislead it.
//
// An entry for virtual memory is the Pages behind a buffer, under a key of our own. Other pages may
// take their addresses, so each call asks the driver what is there, and each replay runs the check
// of kernels/cuda/remap_check.h. A symmetric buffer is such an entry that needs no check. An entry
// whose pages have gone is withdrawn at the next collective step, which lets the driver free them.
#ifndef ALLFOLD_CORE_BACKENDS_CUDA_REGISTRY_H_
#define ALLFOLD_CORE_BACKENDS_CUDA_REGISTRY_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/backends/backend.h"
#include "core/backends/cuda/pages.h"
#include "core/backends/cuda/resources.h"
#include "kernels/cuda/remap_check.h"

namespace allfold::cuda {

class Registry final : public Registrar, public Allocator {
 public:
  // Waits for this rank's kernels, or for at most so long, and says whether they have finished.
  using Drain = std::function<bool(std::optional<std::chrono::milliseconds>)>;

  Registry(const BackendContext& context, Resources& resources, Drain drain);

  // Sets the regions of `args`, for a call whose peers would touch `bytes` of each buffer. Records
  // them if the call is being captured in a scope. What it returns must run before the call.
  std::optional<gpu::RemapCheck> Locate(const void* input, const void* output, uint64_t bytes,
                                        bool captured, gpu::Args& args);

  // Forgets everything. No kernel is running, and none can start.
  void Reset();
  // Shares the symmetric buffers again after that. Collective.
  void Restore();

  void BeginScope() override { in_scope_ = true; }
  void EndScope() override;
  void CancelScope() override;
  void ClearScopes() override;
  void Register(const void* data, size_t size) override;
  void Unregister(const void* data) override;

  void Reclaim() override;
  std::shared_ptr<void> Allocate(size_t size) override;
  void ShareAllocated() override;

 private:
  struct Entry {
    uint64_t key = 0;
    uint32_t index = 0;
    uintptr_t base = 0;
    std::optional<Pages> pages{};
    bool symmetric = false;
    bool offered = false;    // Peers may have it mapped.
    bool published = false;  // All have, and the device's table has their addresses.
    bool in_open_scope = false;
    bool in_ended_scope = false;
    int registrations = 0;

    bool MayBeRemapped() const { return pages && !symmetric; }
    bool IsStale() const { return pages && !pages->Back(base, pages->end() - base); }
  };

  struct Symmetric {
    std::weak_ptr<void> memory;
    size_t size;
  };

  // An entry that has lost other pages than these still serves a call, but is not one `to_keep`.
  Entry* Find(const void* data, size_t size, bool to_keep);
  // Null, with the reason logged, if the memory cannot be shared or the table is full.
  Entry* FindOrAdd(const void* data, size_t size);
  Entry* Refuse(const std::string& reason);
  // Collective. Offers the entries that are held and new. False if a peer cancelled its scope.
  bool Share(const char* topic);
  // Collective. Takes back the entries that are stale, or that nothing holds any more.
  void Withdraw(const char* topic);
  void LeaveScope(bool keep);
  void WriteKey(uint32_t index, uint64_t key) const;
  void WriteRegion(uint32_t index, const gpu::Region& region, size_t bytes) const;

  BackendContext context_;
  Resources& resources_;
  Drain drain_;
  bool in_scope_ = false;
  std::map<uint64_t, Entry> entries_;  // By key.
  std::vector<uint32_t> free_indices_;
  std::multimap<const void*, uint64_t> registered_;  // The key of each registered buffer.
  uint64_t next_pages_key_ = uint64_t{1} << 63;      // Beyond CUDA's.
  std::vector<Symmetric> symmetric_;
  bool has_allocated_ = false;      // The same on all ranks.
  std::set<std::string> refusals_;  // Logged since the latest Share.
};

}  // namespace allfold::cuda

#endif  // ALLFOLD_CORE_BACKENDS_CUDA_REGISTRY_H_
