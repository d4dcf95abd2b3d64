// The back end that carries calls through NCCL.
#ifndef ALLFOLD_CORE_BACKENDS_NCCL_BACKEND_H_
#define ALLFOLD_CORE_BACKENDS_NCCL_BACKEND_H_

#include <memory>

#include "core/backends/backend.h"

namespace allfold::nccl {

// For ranks that have all found one version of NCCL with Probe, and have a GPU each.
// If NCCL cannot start on any rank, Start throws on every rank and leaves Health as it is.
// While a graph holds its calls, Stop throws kInvalidState on every rank and changes nothing.
std::unique_ptr<Backend> MakeBackend(const BackendContext& context);

}  // namespace allfold::nccl

#endif  // ALLFOLD_CORE_BACKENDS_NCCL_BACKEND_H_
