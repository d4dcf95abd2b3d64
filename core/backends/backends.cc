#include "core/backends/backends.h"

#include "core/backends/cuda/backend.h"
#include "core/backends/host/backend.h"
#include "core/backends/nccl/backend.h"
#include "core/base/error.h"

namespace allfold {

std::unique_ptr<Backend> MakeBackend(BackendKind kind, const BackendContext& context) {
  switch (kind) {
    case BackendKind::kHost:
      return host::MakeBackend(context);
    case BackendKind::kCuda:
      return cuda::MakeBackend(context);
    case BackendKind::kNccl:
      return nccl::MakeBackend(context);
  }
  throw Error(ErrorCode::kUnsupported, "this build lacks the back end");
}

}  // namespace allfold
