// The native GPU back end: allfold's own kernels over peer memory, for up to 8 ranks on a machine.
#ifndef ALLFOLD_CORE_BACKENDS_CUDA_BACKEND_H_
#define ALLFOLD_CORE_BACKENDS_CUDA_BACKEND_H_

#include <memory>

#include "core/backends/backend.h"

namespace allfold::cuda {

std::unique_ptr<Backend> MakeBackend(const BackendContext& context);

}  // namespace allfold::cuda

#endif  // ALLFOLD_CORE_BACKENDS_CUDA_BACKEND_H_
