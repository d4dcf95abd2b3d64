// vLLM's custom all-reduce. In a graph its input is registered; an eager call first copies the
// input to a registered buffer, as vLLM does.
#include <algorithm>
#include <flashinfer/comm/vllm_custom_all_reduce.cuh>

#include "bench/gpu/engines/peers.h"
#include "bench/gpu/kernels.h"

namespace allfold::bench {
namespace {

constexpr int kThreads = 512;

// Both kernels are tried far beyond vLLM's own switch points, which are 256 and 512 KiB.
constexpr size_t kMaxOneStageBytes = size_t{2} << 20;
constexpr size_t kLeastTwoStageBytes = size_t{32} << 10;

class Vllm : public Contender {
 public:
  explicit Vllm(Team& team) {
    team.EnablePeerAccess();
    vllm::RankData tables[2] = {};  // The ranks' inputs, and their staging buffers.
    team.ForEach([&](const Rank& rank) {
      // The two-stage kernel keeps its partial results behind the signals.
      memory_.push_back(Allocate(sizeof(vllm::Signal) + team.max_bytes()));
      signals_.signals[rank.index] = static_cast<vllm::Signal*>(memory_.back().get());
      tables[0].ptrs[rank.index] = rank.input.get();
      tables[1].ptrs[rank.index] = rank.scratch.get();
    });
    team.ForEach([&](const Rank&) {
      tables_.push_back(Allocate(sizeof(tables)));
      Check(cudaMemcpy(tables_.back().get(), tables, sizeof(tables), cudaMemcpyHostToDevice));
      Check(cudaDeviceSynchronize());
    });
  }

  std::vector<Variant> Variants(const Case& what) override {
    return Specialise(what, [&]<typename T, int kRanks>() {
      std::vector<Variant> variants;
      if (kRanks == 2 || what.bytes <= kMaxOneStageBytes) {
        variants.push_back(
            {"one stage", Call(what, vllm::cross_device_reduce_1stage<T, kRanks>), true});
      }
      if (what.bytes >= kLeastTwoStageBytes) {
        variants.push_back({"two stages", Call(what, vllm::cross_device_reduce_2stage<T, kRanks>)});
      }
      return variants;
    });
  }

 private:
  template <typename T>
  using Kernel = void (*)(vllm::RankData*, vllm::RankSignals, vllm::Signal*, T*, int, int);

  // No rank has more blocks than its share of the multiprocessors, so all are resident.
  template <typename T>
  RankFunction Call(const Case& what, Kernel<T> kernel) const {
    return [this, what, kernel](const Rank& rank) {
      auto* table = static_cast<vllm::RankData*>(tables_[rank.index].get());
      if (!what.captured()) {
        LaunchCopy(rank, rank.input.get(), what.bytes, rank.scratch.get());
        ++table;
      }
      const int vectors = what.bytes / 16;
      const int most = std::min(rank.max_blocks, +vllm::kMaxBlocks);
      kernel<<<std::min((vectors + kThreads - 1) / kThreads, most), kThreads, 0, rank.stream>>>(
          table, signals_, signals_.signals[rank.index], static_cast<T*>(rank.output.get()),
          rank.index, vectors);
      Check(cudaGetLastError());
    };
  }

  std::vector<DeviceMemory> memory_;
  std::vector<DeviceMemory> tables_;
  vllm::RankSignals signals_ = {};
};

}  // namespace

std::unique_ptr<Contender> MakeVllm(Team& team) { return std::make_unique<Vllm>(team); }

}  // namespace allfold::bench
