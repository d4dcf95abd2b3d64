// The ranks' workspaces, mapped into this process.
//
// They come from the driver's virtual memory functions and not from cudaMalloc, for three reasons.
// Releasing one does not wait for the device, where another communicator may be stalled. The driver
// keeps the memory until the last rank unmaps it, so no kernel can write to a dead peer's freed
// memory. And the addresses outlive the memory, so a graph still works after a restart.
#ifndef ALLFOLD_CORE_BACKENDS_CUDA_WORKSPACE_H_
#define ALLFOLD_CORE_BACKENDS_CUDA_WORKSPACE_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/bootstrap/descriptor.h"

namespace allfold::cuda {

class Workspaces {
 public:
  // The multiple in which `device` allocates.
  static size_t Granularity(int device);

  // Reserves addresses only. `bytes` is a multiple of every rank's granularity.
  Workspaces(int device, int world_size, size_t bytes);
  Workspaces(const Workspaces&) = delete;
  Workspaces& operator=(const Workspaces&) = delete;
  ~Workspaces();

  size_t bytes() const { return bytes_; }
  char* Of(int rank) const;

  // Allocates and maps this rank's own. The descriptor lets a peer map it.
  bootstrap::Descriptor Allocate(int rank);
  void Import(int rank, const bootstrap::Descriptor& descriptor);
  void UnmapAll();

 private:
  // Takes over `handle`.
  void Map(int rank, uint64_t handle);

  int device_;
  int world_size_;
  size_t bytes_;
  uint64_t base_ = 0;
  std::vector<int> mapped_;
};

}  // namespace allfold::cuda

#endif  // ALLFOLD_CORE_BACKENDS_CUDA_WORKSPACE_H_
