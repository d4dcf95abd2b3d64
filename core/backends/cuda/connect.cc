#include "core/backends/cuda/connect.h"

#include <algorithm>
#include <atomic>
#include <functional>

#include "core/device/runtime.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/plan.h"

namespace allfold::cuda {
namespace {

// Enough to fill the links, and few enough that several communicators fit a GPU together.
constexpr int kDefaultLanes = 64;

constexpr uint64_t kSharedPushBytes = uint64_t{2} << 20;

// Messages get an eighth of workspace_size on top of it, before rounding, and at least this.
constexpr uint64_t kLeastPipeBytes = uint64_t{1} << 20;

// The lanes use no more than this, and pinning much more could exhaust the machine.
constexpr uint64_t kMostHostBytes = uint64_t{1} << 30;

// A lane waits for its peers, so the blocks of all ranks on a GPU must be resident at once.
int LaneLimit(const BackendContext& context) {
  const Topology& topology = context.topology;
  int share = std::ranges::min(topology.ranks, {}, &Placement::multiprocessors).multiprocessors;
  if (topology.ranks_per_gpu > 1) share /= topology.ranks_per_gpu * (topology.is_group ? 2 : 1);
  return std::min(share, context.settings.max_blocks.value_or(kDefaultLanes));
}

// Happens once, as graphs keep these values.
SymmetricMemory& Reserve(const BackendContext& context, Resources& resources) {
  const Settings& settings = context.settings;
  const uint64_t size = context.host_memory ? std::min(settings.workspace_size, kMostHostBytes)
                                            : settings.workspace_size;
  SymmetricMemory& workspaces = resources.workspaces.emplace(
      context.channel, resources.device,
      context.host_memory ? SymmetricMemory::Place::kHost : SymmetricMemory::Place::kDevice,
      size + std::max(size / 8, 2 * kLeastPipeBytes), resources.members);
  const int world = workspaces.world_size();
  const int max_cluster = std::ranges::min(context.channel.AllGatherValue(
      "cluster size", resources.has_hopper_features ? gpu::kMaxCluster : 1));

  gpu::Args& args = resources.args;
  args.rank = workspaces.rank();
  args.world = world;
  const uint64_t lane_bytes = std::min(workspaces.bytes() - kLeastPipeBytes, size);
  args.layout = gpu::MakeLayout(lane_bytes, world, LaneLimit(context), max_cluster);
  args.pipes = gpu::MakePipeLayout(args.layout, workspaces.bytes() - lane_bytes, world);
  if (context.host_memory) {
    args.layout.ranks_per_host_link = context.topology.ranks_per_gpu;
  } else if (context.topology.ranks_per_gpu > 1) {
    // Pushing sends the same bytes in fewer trips, but passes through local memory four times as
    // often. Only where the ranks share that memory does going direct pay before chunking does.
    args.layout.push_only_bytes = kSharedPushBytes / world;
  }
  args.timeout_ticks =
      std::min<int64_t>((settings.timeout.count() >> gpu::kTickShift) + 2, gpu::kMaxTimeoutTicks);
  for (int distance = 0; distance < world; ++distance) {
    args.workspaces[distance] = workspaces.Of((args.rank + distance) % world);
  }
  return workspaces;
}

void MapAndCheck(const BackendContext& context, Resources& resources, SymmetricMemory& workspaces) {
  bootstrap::Channel& channel = context.channel;
  const gpu::Args& args = resources.args;
  cudaStream_t stream = resources.stream.get();
  const auto together = [&](const char* topic, const std::function<void()>& step) {
    Together(channel, topic, step, context.host_memory);
  };

  workspaces.Map(channel);
  together("emptying the workspace", [&] {
    device::Check(cudaMemsetAsync(args.workspaces[0], 0xff, workspaces.bytes(), stream),
                  "emptying the workspace");
    resources.Finish("emptying the workspace");
  });

  together("writing to the peers", [&] {
    const Settings::Testing& testing = context.settings.testing;
    if (context.host_memory ? testing.fail_host_check : testing.fail_peer_check) return;
    device::Check(gpu::LaunchWriteStamps(args, stream), "writing to the peers");
    resources.Finish("writing to the peers");
  });

  together("data check", [&] {
    uint32_t& wrong = resources.state->host->wrong_stamp;
    wrong = 0;
    device::Check(gpu::LaunchCheckStamps(args, &resources.state->mapped_host->wrong_stamp, stream),
                  "reading from the peers");
    resources.Finish("reading from the peers");
    if (std::atomic_ref(wrong).load() != 0) {
      throw Error(ErrorCode::kUnsupported,
                  "the data check failed, though the driver claims access (check the IOMMU and "
                  "PCIe ACS settings)");
    }
  });

  device::Check(gpu::LaunchOpen(args, context.settings.testing.first_epoch, stream),
                "opening the workspace");
  resources.Finish("opening the workspace");
}

}  // namespace

void Connect(const BackendContext& context, Resources& resources) {
  SymmetricMemory& workspaces =
      resources.workspaces ? *resources.workspaces : Reserve(context, resources);
  try {
    MapAndCheck(context, resources, workspaces);
    resources.connected = true;
  } catch (...) {
    workspaces.Unmap();
    throw;
  }
}

}  // namespace allfold::cuda
