// Starts every back end that routing could choose, so that no call ever has to.
#ifndef ALLFOLD_CORE_BACKENDS_STARTUP_H_
#define ALLFOLD_CORE_BACKENDS_STARTUP_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/backends/backend.h"
#include "core/backends/nccl/library.h"
#include "core/routing/routing.h"

namespace allfold {

struct StartedBackends {
  Situation situation;
  std::vector<std::unique_ptr<Backend>> backends;  // The native one before NCCL; never empty.

  Backend& Of(BackendKind kind) const {
    return kind == BackendKind::kNccl ? *backends.back() : *backends.front();
  }
};

// MakeBackend and nccl::Probe, or a test's stand-ins.
struct Providers {
  std::function<std::unique_ptr<Backend>(BackendKind, const BackendContext&)> make_backend;
  std::function<nccl::Library(const std::string& path_setting)> find_nccl;
};

// Collective. Fills in NCCL's versions in `topology`, which is the context's. Throws kUnsupported,
// on every rank alike, if no back end can serve; any other failure also fails Health.
StartedBackends StartBackends(const BackendContext& context, Topology& topology,
                              const Providers& providers);

}  // namespace allfold

#endif  // ALLFOLD_CORE_BACKENDS_STARTUP_H_
