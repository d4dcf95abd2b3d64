// What one rank's native back end holds on its GPU, and how it learns that the kernels have left.
#ifndef ALLFOLD_CORE_BACKENDS_CUDA_RESOURCES_H_
#define ALLFOLD_CORE_BACKENDS_CUDA_RESOURCES_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "core/backends/cuda/state_pool.h"
#include "core/backends/cuda/symmetric_memory.h"
#include "core/device/runtime.h"
#include "kernels/cuda/layout.h"

namespace allfold::cuda {

// It refers to nothing else, so that it can outlive its communicator while kernels finish.
struct Resources {
  // The lanes start closed. The device is current.
  explicit Resources(int ordinal);

  // Waits for the private stream.
  void Finish(const char* doing) const;

  // A copy of the kernels' progress, valid until the next.
  const gpu::Progress& Snapshot() const;

  // The same of the first lane for messages.
  const gpu::PipeControl& SnapshotOfPipes() const;

  // Whether the eager calls have finished and no lane has a call inside.
  bool IsIdle(const gpu::Progress& progress) const;

  // Turns later calls away. The workspace may be unmapped once IsIdle holds after this.
  void Close(bool departs = false) const;

  int device;
  bool has_hopper_features = false;
  bool connected = false;  // From a start to the next stop.
  std::shared_ptr<const StateBlock> state;
  device::OwnedStream stream;       // Private, for housekeeping.
  device::OwnedStream side_stream;  // Made at need, as streams share few hardware queues.
  device::Owned<CUevent_st, cudaEventDestroy> event;
  std::vector<int> members;  // The ranks of this machine, if there are others.
  std::optional<SymmetricMemory> workspaces;
  // This rank's mappings of registered memory, by rank and key.
  std::map<std::pair<int, uint64_t>, std::shared_ptr<void>> imports;
  gpu::Args args{};           // The communicator's part.
  uint32_t eager_blocks = 0;  // Launched so far.
};

// Releases the resources once their kernels have finished. It waits only a moment for that, and
// then leaves it to a thread that ends when the work is done.
void Retire(std::unique_ptr<Resources> resources) noexcept;

}  // namespace allfold::cuda

#endif  // ALLFOLD_CORE_BACKENDS_CUDA_RESOURCES_H_
