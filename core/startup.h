// Starts every back end that routing could choose, so that no call ever has to.
#ifndef ALLFOLD_CORE_STARTUP_H_
#define ALLFOLD_CORE_STARTUP_H_

#include <memory>
#include <vector>

#include "core/backend.h"
#include "core/routing.h"

namespace allfold {

struct StartedBackends {
  Situation situation;
  std::vector<std::unique_ptr<Backend>> backends;  // The native one before NCCL; never empty.

  Backend& Of(BackendKind kind) const {
    return kind == BackendKind::kNccl ? *backends.back() : *backends.front();
  }
};

// Collective. Fills in NCCL's versions in `topology`, which is the context's. Throws kUnsupported,
// on every rank alike, if no back end can serve; any other failure also fails Health.
StartedBackends StartBackends(const BackendContext& context, Topology& topology);

}  // namespace allfold

#endif  // ALLFOLD_CORE_STARTUP_H_
