// Collectives between the CPU ranks of one machine, through shared memory.
#ifndef ALLFOLD_CORE_BACKENDS_HOST_BACKEND_H_
#define ALLFOLD_CORE_BACKENDS_HOST_BACKEND_H_

#include <memory>

#include "core/backends/backend.h"

namespace allfold::host {

std::unique_ptr<Backend> MakeBackend(const BackendContext& context);

}  // namespace allfold::host

#endif  // ALLFOLD_CORE_BACKENDS_HOST_BACKEND_H_
