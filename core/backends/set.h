// A communicator's back ends. Every one that routing could choose is started at the join, so that
// no call ever has to start one, and all ranks hold the same set.
#ifndef ALLFOLD_CORE_BACKENDS_SET_H_
#define ALLFOLD_CORE_BACKENDS_SET_H_

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/backends/backend.h"
#include "core/backends/nccl/library.h"
#include "core/backends/neighbours.h"
#include "core/device/link.h"
#include "core/routing/routing.h"

namespace allfold {

// The const methods are as thread-safe as what they call.
class StartedBackends {
 public:
  Situation situation;

  void Add(BackendKind kind, std::unique_ptr<Backend> backend);
  // One that no route names. It stops last, since another's calls use it.
  void AddBeneath(std::unique_ptr<Backend> backend) { newest_first_.push_back(std::move(backend)); }
  size_t size() const { return newest_first_.size(); }
  bool Has(BackendKind kind) const { return by_kind_[static_cast<size_t>(kind)] != nullptr; }
  Backend& Of(BackendKind kind) const { return *by_kind_[static_cast<size_t>(kind)]; }

  // In the reverse of the order in which they started. NCCL, which may refuse to stop, comes first.
  template <typename Step>
  void ForEach(const Step& step) const {
    for (const auto& backend : newest_first_) step(*backend);
  }

  // Destroys them, in that order too.
  void Release();

 private:
  std::vector<std::unique_ptr<Backend>> newest_first_;
  std::array<Backend*, kBackendKindCount> by_kind_{};
};

std::unique_ptr<Backend> MakeBackend(BackendKind kind, const BackendContext& context);
std::vector<Identity> VisibleGpus();
LowerLevel MakeLowerLevel(const BackendContext& context);

// Tests have stand-ins for these.
struct Providers {
  std::function<std::unique_ptr<Backend>(BackendKind, const BackendContext&)> make_backend =
      MakeBackend;
  std::function<nccl::Library(const std::string&)> find_nccl = [](const std::string& setting) {
    return nccl::Probe(setting);
  };
  std::function<std::vector<Identity>()> visible_gpus = VisibleGpus;
  std::function<LowerLevel(const BackendContext&)> make_lower_level = MakeLowerLevel;
  std::function<device::Link(const Identity&, const std::vector<Identity>&)> examine_link =
      [](const Identity& gpu, const std::vector<Identity>& peers) {
        return device::ExamineLink(gpu, peers);
      };
};

// Collective. Fills in NCCL's versions in `topology`, which is the context's. If no back end
// can serve, every rank throws: kUnsupported, or the error with which NCCL failed to start. Any
// other failure also fails Health.
StartedBackends StartBackends(const BackendContext& context, Topology& topology,
                              const Providers& providers = {});

}  // namespace allfold

#endif  // ALLFOLD_CORE_BACKENDS_SET_H_
