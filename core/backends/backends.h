// The one place that names the back ends.
#ifndef ALLFOLD_CORE_BACKENDS_BACKENDS_H_
#define ALLFOLD_CORE_BACKENDS_BACKENDS_H_

#include <memory>

#include "core/backends/backend.h"
#include "core/call/call.h"

namespace allfold {

std::unique_ptr<Backend> MakeBackend(BackendKind kind, const BackendContext& context);

}  // namespace allfold

#endif  // ALLFOLD_CORE_BACKENDS_BACKENDS_H_
