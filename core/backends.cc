#include "core/backends.h"

#include "core/cuda/backend.h"
#include "core/error.h"
#include "core/host/backend.h"
#include "core/nccl/backend.h"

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
