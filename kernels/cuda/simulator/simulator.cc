#include "kernels/cuda/simulator/simulator.h"

#include <algorithm>
#include <cstring>

#include "kernels/cuda/chunked.h"
#include "kernels/cuda/exchange.h"
#include "kernels/cuda/one_shot.h"
#include "kernels/cuda/pipes.h"
#include "kernels/cuda/relay.h"
#include "kernels/cuda/rms_norm.h"
#include "kernels/cuda/select.h"
#include "kernels/cuda/simulator/grid.h"
#include "kernels/cuda/two_shot.h"

namespace allfold::gpu {
namespace {

constexpr int kLanes = 2;
constexpr uint64_t kPushOnlyBytes = 2048;
constexpr size_t kPipeBytes = size_t{36} << 10;

template <typename Body>
struct Entry {
  static SimulatedKernel Address() { return {&Body::Run, kWarpSize + Body::kWorkers}; }
};

SimulatedKernel Find(const Variant& variant) {
  switch (variant.kernel) {
    case Kernel::kOneShot:
      return SelectAllReduce<Entry, OneShot>(variant);
    case Kernel::kTwoShot:
      return SelectAllReduce<Entry, TwoShot>(variant);
    case Kernel::kChunked:
      return SelectAllReduce<Entry, Chunked>(variant);
    case Kernel::kReduceScatter:
      return Entry<ReduceScatter>::Address();
    case Kernel::kCopy:
      return Entry<Copy>::Address();
    case Kernel::kRelayAllReduce:
      return Entry<RelayAllReduce>::Address();
    case Kernel::kRelayReduceScatter:
      return Entry<RelayExchange<true>>::Address();
    case Kernel::kRelayCopy:
      return Entry<RelayExchange<false>>::Address();
    case Kernel::kOneShotRmsNorm:
      return SelectRmsNorm<Entry, OneShotRmsNorm>(variant);
    case Kernel::kTwoShotRmsNorm:
      return SelectOverWorlds<Entry, TwoShotRmsNorm>(variant);
    case Kernel::kSumRows:
      return Entry<SumRows>::Address();
    case Kernel::kAddRmsNorm:
      return SelectLocalNorm<Entry, AddRmsNorm>(variant);
  }
  return {};
}

}  // namespace

SimulatedGpus::SimulatedGpus(const Options& options) : gpus_(options.world) {
  const size_t bytes = size_t{kLanes} * options.lane_bytes;
  for (Gpu& gpu : gpus_) {
    gpu.workspace.resize((bytes + kPipeBytes) / sizeof(LaneControl));
    std::memset(gpu.workspace.data(), 0xff, bytes + kPipeBytes);
    for (LaneState& lane : gpu.state.progress.lanes) {
      lane.ticket = lane.left = options.first_epoch * kTicketStep;
      std::ranges::fill(lane.barriers, options.first_epoch);
    }
  }
  for (int rank = 0; rank < options.world; ++rank) {
    Gpu& gpu = gpus_[rank];
    gpu.seed = (options.seed * kMaxRanks + rank) << 32;
    gpu.args.state = &gpu.state;
    gpu.args.status = &gpu.status;
    gpu.args.timeout_ticks = options.timeout_ticks;
    gpu.args.layout = MakeLayout(bytes, options.world, kLanes, kMaxCluster);
    gpu.args.layout.ranks_per_host_link = options.ranks_per_host_link;
    if (options.ranks_per_host_link == 0) gpu.args.layout.push_only_bytes = kPushOnlyBytes;
    gpu.args.pipes = MakePipeLayout(gpu.args.layout, kPipeBytes, options.world);
    gpu.args.rank = rank;
    gpu.args.world = options.world;
    for (int distance = 0; distance < options.world; ++distance) {
      Gpu& other = gpus_[(rank + distance) % options.world];
      gpu.args.workspaces[distance] = reinterpret_cast<char*>(other.workspace.data());
    }
  }
}

bool SimulatedGpus::MailboxesEmpty(size_t rank) const {
  const Args& args = gpus_[rank].args;
  for (size_t lane = 0; lane < args.layout.lanes; ++lane) {
    const char* const memory = args.workspaces[0] + lane * args.layout.lane_bytes;
    if (!std::all_of(memory + kMailboxOffset, memory + args.layout.staging_offset,
                     [](char byte) { return byte == static_cast<char>(0xff); })) {
      return false;
    }
  }
  return true;
}

RegionRef SimulatedGpus::Register(int rank, uint32_t index, const void* data) {
  constexpr uint64_t kOffset = 48;
  Region& region = gpus_[rank].state.regions[index];
  ++region.key;
  std::ranges::fill(region.addresses, reinterpret_cast<uintptr_t>(data) - kOffset);
  return {region.key, kOffset, index};
}

void SimulatedGpus::CloseAndUnmap() {
  for (Gpu& gpu : gpus_) {
    for (LaneState& lane : gpu.state.progress.lanes) lane.ticket |= kTicketClosed;
    std::ranges::fill(gpu.args.workspaces, nullptr);
  }
}

void SimulatedGpus::RunBatch(const BatchArgs& args, uint32_t blocks) {
  const auto body = [](const Args& batch, Shared& shared) {
    SendReceive::Run(static_cast<const BatchArgs&>(batch), shared);
  };
  // It works with any number of threads, and few are quicker here.
  RunGrid({body, SendReceive::kThreads},
          {.variant = {}, .blocks = blocks, .threads = kWarpSize, .cluster = 1}, args,
          ++gpus_[args.rank].seed);
}

void SimulatedGpus::Run(const Plan& plan, const Args& args) {
  RunGrid(Find(plan.variant), plan, args, ++gpus_[args.rank].seed);
}

}  // namespace allfold::gpu
