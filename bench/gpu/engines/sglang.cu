// SGLang's custom all-reduce: one-shot and two-shot, each by pushing and by pulling. In a graph the
// pulling kernels read registered inputs, and the two-shot works in place. An eager call of theirs
// goes through a workspace, with the copies that SGLang makes.
#ifdef __CUDA_ARCH__
#define SGL_CUDA_ARCH __CUDA_ARCH__
#else
#define SGL_CUDA_ARCH 900  // Only SGLang's own launcher looks at it.
#endif

#include <algorithm>
#include <distributed/custom_all_reduce.cuh>

#include "bench/gpu/engines/peers.h"
#include "bench/gpu/kernels.h"

namespace allfold::bench {
namespace {

namespace distributed = sglang::device::distributed;

constexpr size_t kPhaseBytes = size_t{32} << 20;  // A rank's slots for one call, of all senders.
constexpr size_t kMaxCopyKernelBytes = size_t{8} << 20;
constexpr int kCopyThreads = 128;

// Each kernel is tried far beyond SGLang's own switch points.
constexpr size_t kMaxOneShotBytes = size_t{2} << 20;  // With more than two ranks.
constexpr size_t kLeastTwoShotPushBytes = size_t{16} << 10;
constexpr size_t kLeastPullBytes = size_t{64} << 10;

struct Algorithm {
  bool pushes, one_shot;
  const void* kernel;
};

struct Shape {
  int blocks, threads;
  bool dependent_launch;
};

void Launch(const void* kernel, const Shape& shape, void** arguments, const Rank& rank) {
  cudaLaunchAttribute attribute = {};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = shape.blocks;
  config.blockDim = shape.threads;
  config.stream = rank.stream;
  config.attrs = &attribute;
  config.numAttrs = shape.dependent_launch ? 1 : 0;
  Check(cudaLaunchKernelExC(&config, kernel, arguments));
}

int Covering(size_t items, size_t each) { return (items + each - 1) / each; }

void Copy(const void* from, size_t bytes, void* to, bool dependent_launch, const Rank& rank) {
  if (bytes > kMaxCopyKernelBytes) {
    return Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, rank.stream));
  }
  uint32_t vectors = bytes / 16;
  void* arguments[] = {&to, &from, &vectors};
  Launch(reinterpret_cast<const void*>(sglang::memcpy_kernel<16>),
         {Covering(vectors, kCopyThreads), kCopyThreads, dependent_launch}, arguments, rank);
}

class Sglang : public Contender {
 public:
  explicit Sglang(Team& team)
      : team_(team), hopper_(HasDependentLaunch(0)), slot_bytes_(kPhaseBytes / team.size()) {
    team.EnablePeerAccess();
    std::vector<void*> inputs;
    for (const Rank& rank : team.ranks()) inputs.push_back(rank.input.get());
    team.ForEach([&](const Rank& rank) {
      const size_t table_bytes = inputs.size() * sizeof(void*);
      planes_.push_back({Allocate(2 * kPhaseBytes), Allocate(sizeof(distributed::EpochCounter)),
                         Allocate(rank.max_blocks * sizeof(distributed::Semaphore)),
                         Allocate(table_bytes)});
      Check(cudaMemcpy(planes_.back().inputs.get(), inputs.data(), table_bytes,
                       cudaMemcpyHostToDevice));
      Check(cudaDeviceSynchronize());
    });
  }

  std::vector<Variant> Variants(const Case& what) override {
    Check(cudaSetDevice(0));
    return Specialise(what, [&]<typename T, int kRanks>() {
      std::vector<Variant> variants;
      for (const Algorithm& algorithm : Algorithms<T, kRanks>(what.captured())) {
        if (!Takes(what, algorithm)) continue;
        for (const Shape& shape : Shapes(what, algorithm)) {
          variants.push_back(
              {std::string(algorithm.one_shot ? "one-shot " : "two-shot ") +
                   (algorithm.pushes ? "push, " : "pull, ") + std::to_string(shape.blocks) + " x " +
                   std::to_string(shape.threads) + " threads" +
                   (shape.dependent_launch ? ", dependent launch" : ""),
               algorithm.pushes ? Push<kRanks>(what, algorithm, shape)
                                : Pull<kRanks>(what, algorithm, shape),
               algorithm.one_shot, !algorithm.pushes && !algorithm.one_shot && what.captured()});
        }
      }
      return variants;
    });
  }

 private:
  // One rank's memory, all zero at first but for the table of the ranks' inputs.
  struct Planes {
    DeviceMemory slots, epoch, semaphores, inputs;
  };

  template <typename T, int kRanks>
  static std::vector<Algorithm> Algorithms(bool captured) {
    using Vector = sglang::device::AlignedVector<sglang::packed_t<T>, 8 / sizeof(T)>;
    using Direct = sglang::LoadStoreImpl<Vector, kRanks, true>;
    using Staged = sglang::LoadStoreImpl<Vector, kRanks, false>;
    const auto address = [](auto* kernel) { return reinterpret_cast<const void*>(kernel); };
    return {
        {true, true, address(sglang::all_reduce_1shot_push_kernel<T, kRanks, true>)},
        {true, false, address(sglang::all_reduce_2shot_push_kernel<T, kRanks, true>)},
        {false, true,
         captured ? address(sglang::all_reduce_1shot_pull_kernel<Direct, T, kRanks, true>)
                  : address(sglang::all_reduce_1shot_pull_kernel<Staged, T, kRanks, true>)},
        {false, false,
         captured ? address(sglang::all_reduce_2shot_pull_kernel<Direct, T, kRanks, true>)
                  : address(sglang::all_reduce_2shot_pull_kernel<Staged, T, kRanks, true>)},
    };
  }

  bool Takes(const Case& what, const Algorithm& algorithm) const {
    if (algorithm.one_shot && what.ranks > 2 && what.bytes > kMaxOneShotBytes) return false;
    if (!algorithm.pushes) return what.bytes >= kLeastPullBytes;
    if (algorithm.one_shot) return what.bytes <= slot_bytes_;
    return what.bytes >= kLeastTwoShotPushBytes && 2 * what.bytes <= slot_bytes_ * what.ranks;
  }

  // SGLang's own on a GPU the size of a rank's share, with and without dependent launch, and others
  // that may be faster: no idle blocks, half of the blocks, half of the threads.
  std::vector<Shape> Shapes(const Case& what, const Algorithm& algorithm) const {
    const int share = team_.ranks()[0].max_blocks;
    const size_t vectors = what.bytes / 16;
    const size_t work = algorithm.pushes || algorithm.one_shot ? vectors : vectors / what.ranks;
    int threads = 128;
    while (threads < 1024 && Covering(work, threads) > share) threads *= 2;

    // A pushing block with an idle warp may let the next call in while it still waits. Unless two
    // blocks fit a multiprocessor, that call could take a peer's room.
    int each = 0;
    Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, algorithm.kernel, threads, 0));
    int blocks = share;
    if (algorithm.pushes && each < 2 && team_.shares_gpu()) {
      const size_t pushed = algorithm.one_shot ? vectors : vectors - vectors / what.ranks;
      blocks = std::clamp<int>(pushed / threads, 1, share);
    }
    const int busy = Covering(work, threads);
    std::vector<Shape> shapes = {{share, threads, false}};
    if (hopper_) shapes.push_back({blocks, threads, true});
    shapes.push_back({busy < blocks ? busy : std::max(blocks / 2, 1), threads, hopper_});
    if (threads == 1024) shapes.push_back({share, threads / 2, hopper_});
    return shapes;
  }

  template <int kRanks>
  RankFunction Push(const Case& what, const Algorithm& algorithm, const Shape& shape) const {
    return [=, this](const Rank& rank) {
      sglang::AllReducePushParams<kRanks> params = {};
      params.input = rank.input.get();
      params.output = rank.output.get();
      params.num_vecs = what.bytes / 16;
      params.rank = rank.index;
      for (int peer = 0; peer < kRanks; ++peer) {
        params.ws.workspaces[peer] = static_cast<uint8_t*>(planes_[peer].slots.get());
      }
      params.ws.counter = static_cast<distributed::EpochCounter*>(planes_[rank.index].epoch.get());
      params.ws.slot_bytes = slot_bytes_;
      void* argument = &params;
      Launch(algorithm.kernel, shape, &argument, rank);
    };
  }

  template <int kRanks>
  RankFunction Pull(const Case& what, const Algorithm& algorithm, const Shape& shape) const {
    return [=, this](const Rank& rank) {
      sglang::AllReducePullParams<kRanks> params = {};
      params.output = rank.output.get();
      params.num_vecs = what.bytes / 16;
      params.rank = rank.index;
      params.graph_params = static_cast<void* const*>(planes_[rank.index].inputs.get());
      for (int peer = 0; peer < kRanks; ++peer) {
        params.ws.semaphores[peer] =
            static_cast<distributed::Semaphore*>(planes_[peer].semaphores.get());
        params.ws.workspaces[peer] = static_cast<uint8_t*>(team_.ranks()[peer].scratch.get());
      }
      const bool staged = !what.captured();
      void* workspace = rank.scratch.get();
      if (staged) Copy(rank.input.get(), what.bytes, workspace, shape.dependent_launch, rank);
      void* argument = &params;
      Launch(algorithm.kernel, shape, &argument, rank);
      if (staged && !algorithm.one_shot) {
        Copy(workspace, what.bytes, rank.output.get(), shape.dependent_launch, rank);
      }
    };
  }

  const Team& team_;
  bool hopper_;
  size_t slot_bytes_;
  std::vector<Planes> planes_;
};

}  // namespace

std::unique_ptr<Contender> MakeSglang(Team& team) { return std::make_unique<Sglang>(team); }

}  // namespace allfold::bench
