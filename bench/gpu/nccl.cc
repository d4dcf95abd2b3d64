// NCCL as a contender, on its peer-memory path. Ranks can share a GPU from NCCL 2.30.3 on.
#include <algorithm>
#include <climits>
#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "bench/gpu/contender.h"
#include "bench/library.h"

namespace allfold::bench {
namespace {

// NCCL's unique ID has the size of ours, and its types and operators have the same numbers.
using UniqueId = allfold_unique_id;

// ncclConfig_t of version 2.18, which later versions accept. INT_MIN is "not set".
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21801;
  int blocking = INT_MIN;
  int cluster_size = INT_MIN;
  int min_blocks = INT_MIN;
  int max_blocks = INT_MIN;
  const char* network = nullptr;
  int split_share = INT_MIN;
};

constexpr int kMaxChannels = 64;

class Nccl : public Contender {
 public:
  Nccl(Team& team, const Library& library)
      : team_(team),
        error_string_(library.Find<const char*(int)>("ncclGetErrorString")),
        last_error_(library.Find<const char*(void*)>("ncclGetLastError")),
        destroy_(library.Find<int(void*)>("ncclCommDestroy")),
        all_reduce_(library.Find<AllReduce>("ncclAllReduce")),
        comms_(team.size()) {
    int version = 0;
    CheckNccl(library.Find<int(int*)>("ncclGetVersion")(&version));
    // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing changes the environment any more.
    const char* protocol = std::getenv("NCCL_PROTO");
    name_ = std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
            std::to_string(version % 100) + ", protocol " +
            (protocol != nullptr ? protocol : "auto");

    UniqueId id;
    CheckNccl(library.Find<int(UniqueId*)>("ncclGetUniqueId")(&id));
    auto* join = library.Find<int(void**, int, UniqueId, int, Config*)>("ncclCommInitRankConfig");
    team.Run([&](const Rank& rank) {
      Config config;
      // A channel is a block that fills a multiprocessor. It uses fewer for small calls.
      if (team.shares_gpu()) {
        config.min_blocks = config.max_blocks = std::min(rank.max_blocks / 2 * 2, kMaxChannels);
      }
      CheckNccl(join(&comms_[rank.index], team.size(), id, rank.index, &config));
    });
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): only a lost CUDA context would throw.
  ~Nccl() override {
    team_.Run([this](const Rank& rank) { destroy_(comms_[rank.index]); });
  }

  std::vector<Variant> Variants(const Case& what) override {
    return {{name_, [this, what](const Rank& rank) {
               CheckNccl(all_reduce_(rank.input.get(), rank.output.get(), what.count(), what.dtype,
                                     ALLFOLD_OP_SUM, comms_[rank.index], rank.stream));
             }}};
  }

 private:
  using AllReduce = int(const void*, void*, size_t, int, int, void*, cudaStream_t);

  void CheckNccl(int status) const {
    if (status == 0) return;
    throw std::runtime_error(std::string(error_string_(status)) + ": " + last_error_(nullptr));
  }

  Team& team_;
  const char* (*error_string_)(int);
  const char* (*last_error_)(void*);
  int (*destroy_)(void*);
  AllReduce* all_reduce_;
  std::vector<void*> comms_;
  std::string name_;
};

}  // namespace

Entry NcclEntry(const std::string& library, bool shares_gpu) {
  // The user's own values win. Without graph mixing, a captured call is a bare kernel node.
  std::vector<std::pair<const char*, const char*>> settings = {
      {"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_IB_DISABLE", "1"}, {"NCCL_GRAPH_MIXING_SUPPORT", "0"}};
  if (shares_gpu) {
    // Clusters leave some multiprocessors unusable, and then not every rank would be resident.
    settings.insert(settings.end(), {{"NCCL_MULTI_RANK_GPU_ENABLE", "1"},
                                     {"NCCL_NVLS_ENABLE", "0"},
                                     {"NCCL_CGA_CLUSTER_SIZE", "0"}});
  }
  for (const auto& [name, value] : settings) setenv(name, value, 0);  // NOLINT(*-mt-unsafe)
  return {"nccl",
          [](const Case& what) {
            return what.operation == Operation::kAllReduce && what.mode != Mode::kHostTime;
          },
          [library](Team& team) { return std::make_unique<Nccl>(team, Library(library)); }};
}

}  // namespace allfold::bench
