// How the ranks of a machine map each other's registered memory.
#ifndef ALLFOLD_CORE_BACKENDS_CUDA_IMPORTS_H_
#define ALLFOLD_CORE_BACKENDS_CUDA_IMPORTS_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>
#include <vector>

#include "core/backends/backend.h"
#include "core/backends/cuda/pages.h"
#include "core/backends/cuda/resources.h"

namespace allfold::cuda {

// An allocation of cudaMalloc's, or Pages.
struct Offer {
  uint64_t key;
  uint64_t base;
  uint64_t bytes;  // These two are of Pages, and otherwise 0.
  uint64_t mappings;
  cudaIpcMemHandle_t handle;
};

// Maps the offers of each rank, and returns this rank's address for each, or 0 with the reason
// logged. `own` has the mappings of this rank's offers in order, which get a second address here
// too. All that is mapped goes into `resources.imports`. Collective.
std::vector<uint64_t> ImportOffers(const BackendContext& context, Resources& resources,
                                   const char* topic, std::span<const std::vector<Offer>> offers,
                                   std::span<const Pages::Mapping* const> own);

}  // namespace allfold::cuda

#endif  // ALLFOLD_CORE_BACKENDS_CUDA_IMPORTS_H_
