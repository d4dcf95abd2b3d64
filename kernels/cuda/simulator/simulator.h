// GPUs that exist only on the CPU, for testing the kernels' protocols where there is no device.
#ifndef ALLFOLD_KERNELS_CUDA_SIMULATOR_SIMULATOR_H_
#define ALLFOLD_KERNELS_CUDA_SIMULATOR_SIMULATOR_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/plan.h"

namespace allfold::gpu {

// One thread at a time may act for each rank.
class SimulatedGpus {
 public:
  struct Options {
    int world = 2;
    uint32_t lane_bytes = 0;  // There are two lanes.
    uint32_t first_epoch = 0;
    uint32_t timeout_ticks = 60'000;
    uint64_t seed = 0;
    uint32_t ranks_per_host_link = 0;
  };

  explicit SimulatedGpus(const Options& options);

  const Args& ArgsOf(int rank) const { return gpus_[rank].args; }
  Status& StatusOf(size_t rank) { return gpus_[rank].status; }
  uint64_t DirectCalls(int rank) const { return gpus_[rank].state.progress.direct_calls; }
  bool MailboxesEmpty(size_t rank) const;

  // Fills an entry of the rank's table.
  RegionRef Register(int rank, uint32_t index, const void* data);

  // Afterwards any access to a workspace crashes.
  void CloseAndUnmap();

  // Runs a kernel to its end, after a random delay.
  void Run(const Plan& plan, const Args& args);
  void RunBatch(const BatchArgs& args, uint32_t blocks);

 private:
  struct Gpu {
    State state{};
    Args args{};
    Status status{};
    std::vector<LaneControl> workspace;
    uint64_t seed = 0;
  };

  std::vector<Gpu> gpus_;
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_SIMULATOR_SIMULATOR_H_
