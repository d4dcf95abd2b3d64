// Makes the ranks' workspaces, maps them on every rank, and checks that data really crosses.
#ifndef ALLFOLD_CORE_BACKENDS_CUDA_CONNECT_H_
#define ALLFOLD_CORE_BACKENDS_CUDA_CONNECT_H_

#include "core/backends/backend.h"
#include "core/backends/cuda/resources.h"

namespace allfold::cuda {

// Collective. Completes resources.args and opens the lanes. If any rank cannot reach any other, all
// throw kUnsupported with that rank's reason, and nothing stays mapped.
void Connect(const BackendContext& context, Resources& resources);

}  // namespace allfold::cuda

#endif  // ALLFOLD_CORE_BACKENDS_CUDA_CONNECT_H_
