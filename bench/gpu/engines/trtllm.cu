// TensorRT-LLM's one-shot and two-shot kernels, plain and with the fused RMSNorm. They accumulate
// in float32, as allfold does. A cluster of blocks works on one row at a time, 16 bytes a thread.
#include <algorithm>
#include <array>
#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>

#include "bench/gpu/engines/peers.h"
#include "bench/gpu/kernels.h"

namespace allfold::bench {
namespace {

namespace trt = flashinfer::trtllm_allreduce_fusion;
using Pattern = trt::AllReduceFusionPattern;

constexpr size_t kMailboxBytes = size_t{16} << 20;  // Holds all ranks' inputs to a one-shot call.
constexpr size_t kLeastTwoShotBytes = size_t{64} << 10;
constexpr size_t kPlainWidth = 4096;  // A plain all-reduce needs rows too.
constexpr int kMaxCluster = 8;
constexpr int kLeastThreads = 128;

struct Kernel {
  const char* name;
  const void* function;
  bool two_shot;
  bool dependent_launch;
  bool triggers_early;
};

struct Shape {
  int rows, width;
  int threads, cluster, clusters;
};

// `config` points into the object.
class Launch {
 public:
  Launch(const Shape& shape, bool dependent_launch, cudaStream_t stream) {
    config.gridDim = shape.clusters * shape.cluster;
    config.blockDim = shape.threads;
    config.stream = stream;
    config.attrs = attributes_;
    if (shape.cluster > 1) {
      Add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(shape.cluster), 1, 1};
    }
    if (dependent_launch) {
      Add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
  }
  Launch(const Launch&) = delete;

  cudaLaunchConfig_t config = {};

 private:
  cudaLaunchAttributeValue& Add(cudaLaunchAttributeID id) {
    attributes_[config.numAttrs].id = id;
    return attributes_[config.numAttrs++].val;
  }

  cudaLaunchAttribute attributes_[2] = {};
};

__global__ void FillWithNegativeZero(uint32_t* words, size_t count) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    words[i] = 0x80000000U;
  }
}

class Trtllm : public Contender {
 public:
  explicit Trtllm(Team& team) : team_(team), hopper_(HasDependentLaunch(0)) {
    team.EnablePeerAccess();
    // A workspace lists all ranks' two-shot buffers, barriers and mailboxes, then its own counters.
    const int ranks = team.size();
    std::vector<void*> table(3 * ranks + 1);
    team.ForEach([&](const Rank& rank) {
      table[rank.index] = Keep(2 * team.max_bytes());
      table[ranks + rank.index] = Keep(ranks * trt::details::kBarrierFlagCount * sizeof(int));
      void* mailboxes = table[2 * ranks + rank.index] = Keep(3 * kMailboxBytes);
      FillWithNegativeZero<<<128, 512>>>(static_cast<uint32_t*>(mailboxes), 3 * kMailboxBytes / 4);
      Check(cudaGetLastError());
    });
    team.ForEach([&](const Rank&) {
      const int counters[5] = {0, 0, 0, kMailboxBytes, 0};
      table.back() = Upload(counters, sizeof(counters));
      workspaces_.push_back(
          static_cast<void**>(Upload(table.data(), table.size() * sizeof(void*))));
    });
  }

  std::vector<Variant> Variants(const Case& what) override {
    Check(cudaSetDevice(0));
    return Specialise(what, [&]<typename T, int kRanks>() {
      return what.operation == Operation::kRmsNorm
                 ? VariantsOf<Pattern::kARResidualRMSNorm, T, kRanks>(what)
                 : VariantsOf<Pattern::kAllReduce, T, kRanks>(what);
    });
  }

 private:
  void* Keep(size_t bytes) { return memory_.emplace_back(Allocate(bytes)).get(); }

  void* Upload(const void* data, size_t bytes) {
    void* copy = Keep(bytes);
    Check(cudaMemcpy(copy, data, bytes, cudaMemcpyHostToDevice));
    Check(cudaDeviceSynchronize());
    return copy;
  }

  template <Pattern kPattern, typename T, int kRanks>
  std::vector<Variant> VariantsOf(const Case& what) const {
    constexpr bool kWiden = sizeof(T) < sizeof(float);
    const auto* late = reinterpret_cast<const void*>(
        trt::allreduce_fusion_kernel_oneshot_lamport<kPattern, T, kRanks, kWiden, true>);
    const auto* early = reinterpret_cast<const void*>(
        trt::allreduce_fusion_kernel_oneshot_lamport<kPattern, T, kRanks, kWiden, false>);
    const auto* two_shot = reinterpret_cast<const void*>(
        trt::allreduce_fusion_kernel_twoshot_sync<kPattern, T, kRanks, kWiden>);
    const Kernel kernels[] = {
        {"one-shot", late, false, false, false},
        {"one-shot, dependent launch", late, false, true, false},
        {"one-shot, dependent launch, early trigger", early, false, true, true},
        {"two-shot", two_shot, true, false, false},
        {"two-shot, dependent launch", two_shot, true, true, false},
    };
    std::vector<Variant> variants;
    for (const Kernel& kernel : kernels) {
      for (Shape shape : Shapes(what, kernel)) {
        shape.clusters = std::min(shape.clusters, ResidentClusters(kernel, shape));
        if (shape.clusters == 0) continue;
        variants.push_back({std::string(kernel.name) + ", " + std::to_string(shape.threads) +
                                " threads, clusters of " + std::to_string(shape.cluster),
                            Call<T, kRanks>(what, kernel, shape), !kernel.two_shot});
      }
    }
    return variants;
  }

  // The shape that TensorRT-LLM would pick on a GPU the size of a rank's share, and another that
  // may be faster: one without clusters, or with rows twice as wide.
  std::vector<Shape> Shapes(const Case& what, const Kernel& kernel) const {
    const bool plain = what.operation == Operation::kAllReduce;
    const int width = plain ? std::min(what.count(), kPlainWidth) : what.width();
    const int rows = what.count() / width;
    const bool takes = kernel.two_shot ? what.bytes >= kLeastTwoShotBytes && rows >= what.ranks
                                       : what.bytes * what.ranks <= kMailboxBytes;
    const int row_threads = what.bytes / rows / 16;
    if (!takes || what.count() % width != 0 || (kernel.dependent_launch && !hopper_)) return {};

    cudaFuncAttributes attributes;
    Check(cudaFuncGetAttributes(&attributes, kernel.function));
    const int budget = team_.ranks()[0].max_blocks;
    const auto clusters_for = [&](int all_rows) {
      return kernel.two_shot ? (all_rows + what.ranks - 1) / what.ranks : all_rows;
    };
    const auto make = [&](int all_rows, int row_width, int threads, int cluster) {
      return Shape{all_rows, row_width, threads, cluster,
                   std::min(clusters_for(all_rows), budget / cluster)};
    };

    const int wanted = clusters_for(rows);
    int cluster = hopper_ ? kMaxCluster : 1;
    for (; cluster > 1; cluster /= 2) {
      const int threads = row_threads / cluster;
      const bool too_thin = row_threads % (32 * cluster) != 0 || threads < kLeastThreads;
      const bool too_many =
          wanted * cluster > budget && 2 * threads <= attributes.maxThreadsPerBlock;
      if (!too_thin && !too_many) break;
    }
    const int threads = row_threads / cluster;
    std::vector<Shape> shapes = {make(rows, width, threads, cluster)};
    if (cluster > 1) {
      shapes.push_back(plain ? make(rows * cluster, width / cluster, threads, 1)
                             : make(rows, width, row_threads, 1));
    } else if (plain && wanted > budget && rows % 2 == 0) {
      shapes.push_back(make(rows / 2, 2 * width, 2 * threads, 1));
    }
    std::erase_if(shapes, [&](const Shape& shape) {
      return shape.threads > attributes.maxThreadsPerBlock || shape.clusters == 0;
    });
    return shapes;
  }

  // These kernels wait without limit, so every block that may be waiting must fit at once. Returns
  // how many clusters that leaves a rank. They loop over the rows, so any number above 0 works.
  int ResidentClusters(const Kernel& kernel, const Shape& shape) const {
    int each = 0;
    int processors = 0;
    Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel.function, shape.threads, 0));
    Check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));
    int room = each * processors;
    if (shape.cluster > 1) {
      const Launch launch(shape, false, nullptr);
      Check(cudaOccupancyMaxActiveClusters(&room, kernel.function, &launch.config));
    }
    if (!team_.shares_gpu()) return room;
    // Clusters that share multiprocessors may pack badly.
    if (shape.cluster > 1 && each > 1) room /= 2;
    // After an early trigger, a rank's next call takes up room while this one still waits.
    return room / team_.size() / (kernel.triggers_early ? 2 : 1);
  }

  template <typename T, int kRanks>
  RankFunction Call(const Case& what, const Kernel& kernel, const Shape& shape) const {
    std::array<int, kRanks> first_rows;
    std::array<int, kRanks> row_counts;
    for (int rank = 0; rank < kRanks; ++rank) {
      first_rows[rank] = rank == 0 ? 0 : first_rows[rank - 1] + row_counts[rank - 1];
      row_counts[rank] = (shape.rows + kRanks - 1 - rank) / kRanks;
    }
    return [=, this](const Rank& rank) {
      trt::AllReduceFusionParams<T> params = {};
      params.nranks = kRanks;
      params.rank = rank.index;
      params.size = what.count();
      params.hidden_dim = shape.width;
      params.workspace = workspaces_[rank.index];
      params.allreduce_in = rank.input.get();
      params.allreduce_out = params.norm_out = rank.output.get();
      params.residual_in = rank.residual.get();
      params.residual_out = rank.residual_output.get();
      params.rms_gamma = rank.weight.get();
      params.rms_eps = kEpsilon;
      // The one-shot kernels take only the first argument.
      auto first = first_rows;
      auto counts = row_counts;
      void* arguments[] = {&params, &first, &counts};
      const Launch launch(shape, kernel.dependent_launch, rank.stream);
      Check(cudaLaunchKernelExC(&launch.config, kernel.function, arguments));
    };
  }

  Team& team_;
  bool hopper_;
  std::vector<DeviceMemory> memory_;
  std::vector<void**> workspaces_;
};

}  // namespace

std::unique_ptr<Contender> MakeTrtllm(Team& team) { return std::make_unique<Trtllm>(team); }

}  // namespace allfold::bench
