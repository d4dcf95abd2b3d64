// Memory of one size from each rank of a machine, all of which every rank's GPU can reach. Any
// number of these may exist, and each has the same addresses for as long as it lives.
//
// It comes from the driver's virtual memory functions and not from cudaMalloc, for three reasons.
// Releasing it does not wait for the device, where another communicator may be stalled. The driver
// keeps the memory until the last rank unmaps it, so no kernel can write to a dead peer's freed
// memory. And the addresses outlive the memory, so a graph still works after a restart.
#ifndef ALLFOLD_CORE_BACKENDS_CUDA_SYMMETRIC_MEMORY_H_
#define ALLFOLD_CORE_BACKENDS_CUDA_SYMMETRIC_MEMORY_H_

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "core/bootstrap/channel.h"

namespace allfold::cuda {

// Runs `step` on every rank. If CUDA fails on any of them, all throw kUnsupported with its reason.
// With `host_memory` they do so for a lack of memory too, as NCCL may still serve.
void Together(bootstrap::Channel& channel, const char* topic, const std::function<void()>& step,
              bool host_memory = false);

// What is collective throws as Together does.
class SymmetricMemory {
 public:
  enum class Place : uint8_t { kDevice, kHost };

  // Reserves addresses only. The size is rounded down to the unit in which the GPUs allocate, but
  // is at least one such unit. Collective. Where the channel spans machines, `members` are the
  // ranks of this one in ascending order, and a rank below is a place in that list.
  SymmetricMemory(bootstrap::Channel& channel, int device, Place place, size_t bytes,
                  std::vector<int> members = {});
  SymmetricMemory(const SymmetricMemory&) = delete;
  SymmetricMemory& operator=(const SymmetricMemory&) = delete;
  ~SymmetricMemory();

  int rank() const { return rank_; }
  int world_size() const { return world_size_; }
  size_t bytes() const { return bytes_; }
  char* Of(int rank) const;

  // Allocates this rank's memory, not initialised, and maps every rank's. Collective.
  void Map(bootstrap::Channel& channel);
  // Also after a Map that threw.
  void Unmap();

 private:
  bool on_host() const { return properties_.location.type != CU_MEM_LOCATION_TYPE_DEVICE; }
  CUmemGenericAllocationHandle Allocate();
  // Takes over `handle`.
  void MapOne(int rank, CUmemGenericAllocationHandle handle);

  int device_;
  std::vector<int> members_;
  int world_size_;
  int rank_;
  CUmemAllocationProp properties_{};
  size_t bytes_ = 0;
  CUdeviceptr base_ = 0;
  std::vector<int> mapped_;
};

}  // namespace allfold::cuda

#endif  // ALLFOLD_CORE_BACKENDS_CUDA_SYMMETRIC_MEMORY_H_
