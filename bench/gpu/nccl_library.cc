#include "bench/gpu/nccl_library.h"

#include <climits>
#include <cstdlib>
#include <stdexcept>
#include <utility>
#include <vector>

namespace allfold::bench {
namespace {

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

// ncclCollConfig_t.
struct CallConfig {
  static constexpr int kVersion = 23200;

  size_t size = sizeof(CallConfig);
  unsigned magic = 0xcafebeef;
  unsigned version = kVersion;
  void* extensions = nullptr;
  int min_blocks = INT_MIN;
  int max_blocks = INT_MIN;
  int multicast_blocks = INT_MIN;
  int cluster_size = INT_MIN;
  const char* algorithm = nullptr;
  int force_algorithm = 0;  // One that cannot run gives way to NCCL's own choice.
  int block_policy = INT_MIN;
  uint64_t profiler_tag = 0;
  void* launch_event = nullptr;
};

constexpr int kSymmetricWindow = 1;  // NCCL_WIN_COLL_SYMMETRIC

}  // namespace

void NcclLibrary::Prepare(bool shares_gpu) {
  // Without graph mixing, a captured call is a bare kernel node.
  std::vector<std::pair<const char*, const char*>> settings = {
      {"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_IB_DISABLE", "1"}, {"NCCL_GRAPH_MIXING_SUPPORT", "0"}};
  if (shares_gpu) {
    // Clusters leave some multiprocessors unusable, and then not every rank would be resident.
    settings.insert(settings.end(), {{"NCCL_MULTI_RANK_GPU_ENABLE", "1"},
                                     {"NCCL_NVLS_ENABLE", "0"},
                                     {"NCCL_CGA_CLUSTER_SIZE", "0"}});
  }
  for (const auto& [name, value] : settings) setenv(name, value, 0);  // NOLINT(*-mt-unsafe)
}

NcclLibrary::NcclLibrary(const std::string& path)
    : library_(path), all_reduce_(library_.Find<AllReduce>("ncclAllReduce")) {
  Check(library_.Find<int(int*)>("ncclGetVersion")(&version_));
  if (version_ >= CallConfig::kVersion) {
    all_reduce_with_ = library_.Find<AllReduceWith>("ncclAllReduceConfig");
  }
}

std::string NcclLibrary::Version() const {
  return std::to_string(version_ / 10000) + "." + std::to_string(version_ / 100 % 100) + "." +
         std::to_string(version_ % 100);
}

NcclLibrary::UniqueId NcclLibrary::NewId() const {
  UniqueId id;
  Check(library_.Find<int(UniqueId*)>("ncclGetUniqueId")(&id));
  return id;
}

void* NcclLibrary::Join(const UniqueId& id, int rank, int ranks, int share, bool all_blocks) const {
  Config config;
  if (share > 0) config.max_blocks = MostBlocks(share);
  if (share > 0) config.min_blocks = all_blocks ? config.max_blocks : 1;
  void* comm = nullptr;
  auto* join = library_.Find<int(void**, int, UniqueId, int, Config*)>("ncclCommInitRankConfig");
  Check(join(&comm, ranks, id, rank, &config));
  return comm;
}

void NcclLibrary::Destroy(void* comm) const {
  Check(library_.Find<int(void*)>("ncclCommDestroy")(comm));
}

void NcclLibrary::Abort(void* comm) const {
  Check(library_.Find<int(void*)>("ncclCommAbort")(comm));
}

DeviceMemory NcclLibrary::Allocate(size_t bytes) const {
  void* data = nullptr;
  Check(library_.Find<int(void**, size_t)>("ncclMemAlloc")(&data, bytes));
  return {data, library_.Find<int(void*)>("ncclMemFree")};
}

void* NcclLibrary::Register(void* comm, void* buffer, size_t bytes) const {
  void* window = nullptr;
  auto* add = library_.Find<int(void*, void*, size_t, void**, int)>("ncclCommWindowRegister");
  Check(add(comm, buffer, bytes, &window, kSymmetricWindow));
  if (window == nullptr) throw std::runtime_error("NCCL has no symmetric memory on these GPUs");
  return window;
}

void NcclLibrary::Deregister(void* comm, void* window) const {
  Check(library_.Find<int(void*, void*)>("ncclCommWindowDeregister")(comm, window));
}

void NcclLibrary::Sum(void* comm, const void* input, size_t count, allfold_dtype dtype,
                      cudaStream_t stream, const Choice& choice, void* output) const {
  CallConfig config;
  config.algorithm = choice.algorithm;
  if (choice.blocks > 0) config.min_blocks = config.max_blocks = choice.blocks;
  Check(all_reduce_with_(input, output, count, dtype, ALLFOLD_OP_SUM, comm, stream, &config));
}

void NcclLibrary::Check(int status) const {
  if (status == 0) return;
  const std::string kind = library_.Find<const char*(int)>("ncclGetErrorString")(status);
  throw std::runtime_error(kind + ": " +
                           library_.Find<const char*(void*)>("ncclGetLastError")(nullptr));
}

}  // namespace allfold::bench
