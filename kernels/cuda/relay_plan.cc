#include "kernels/cuda/relay_plan.h"

#include <algorithm>

#include "kernels/cuda/span.h"

namespace allfold::gpu {
namespace {

// These are for one link, and so are divided among the ranks that share it.
// What mailboxes may receive in an exchange: emptying more takes longer than a barrier.
constexpr uint64_t kLinkMailboxBytes = uint64_t{128} << 10;
// What is read in one step, which should outlast a barrier.
constexpr uint64_t kLinkStepBytes = uint64_t{256} << 10;
// Enough to keep reads in flight. Each further one has flags and a fence of its own.
constexpr uint64_t kLinkBlocks = 32;

constexpr uint64_t kLeastPiece = 2 * kWarpSize;

}  // namespace

Kernel RelayedOr(Kernel kernel, const Args& args) {
  const uint64_t sharers = args.layout.ranks_per_host_link;
  if (sharers == 0) return kernel;
  if (kernel == Kernel::kChunked) return Kernel::kRelayAllReduce;
  if (args.bytes * (args.world - 1) * sharers <= kLinkMailboxBytes) return kernel;
  if (kernel == Kernel::kCopy) return Kernel::kRelayCopy;
  return kernel == Kernel::kReduceScatter ? Kernel::kRelayReduceScatter : kernel;
}

Cut SpreadRelay(Kernel kernel, const Args& args) {
  const Layout& layout = args.layout;
  const uint64_t sharers = layout.ranks_per_host_link;
  const uint64_t shards = kernel == Kernel::kRelayAllReduce ? RelayShards(args.world) : 1;
  const uint64_t shard = DivideUp(VectorsIn(args.bytes), shards);
  // For each vector of a piece, a rank reads one from each sender, twice if there are shards.
  const uint64_t senders = args.root >= 0 ? 1 : std::max(args.world - 1, 1);
  const uint64_t reads = senders * (shards > 1 ? 2 : 1) * sizeof(Vec);

  const uint64_t most_blocks = std::clamp<uint64_t>(kLinkBlocks / sharers, 1, layout.lanes);
  const uint64_t blocks = std::min(most_blocks, DivideUp(shard, kLeastPiece));
  const uint64_t wanted = std::max(kLinkStepBytes / sharers / reads / blocks, kLeastPiece);
  const uint64_t most =
      std::min<uint64_t>(wanted / kLineVectors * kLineVectors, RelaySlotVectors(layout));
  const uint64_t rounds = DivideUp(shard, blocks * most);
  const uint64_t piece = DivideUp(shard, blocks * rounds * kLineVectors) * kLineVectors;
  return {static_cast<uint32_t>(blocks), static_cast<uint32_t>(piece),
          static_cast<uint32_t>(rounds)};
}

}  // namespace allfold::gpu
