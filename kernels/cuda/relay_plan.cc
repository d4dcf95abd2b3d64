#include "kernels/cuda/relay_plan.h"

#include <algorithm>

#include "kernels/cuda/span.h"

namespace allfold::gpu {
namespace {

// These two are for one link, and so are divided among the ranks that share it.
// What mailboxes may receive in an exchange: emptying more takes longer than a barrier.
constexpr uint64_t kLinkMailboxBytes = uint64_t{192} << 10;
// Enough to keep reads in flight. Each further one has flags and a fence of its own.
constexpr uint64_t kLinkBlocks = 32;

constexpr uint64_t kLongPipeline = 8;  // In rounds.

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
  const uint64_t shards = kernel == Kernel::kRelayAllReduce ? RelayShards(args.world) : 1;
  const uint64_t shard = DivideUp(VectorsIn(args.bytes), shards);
  // A step must outlast a barrier, and a longer one only fills the pipeline later. Without shards
  // it reads less for each vector of a piece.
  const uint64_t most =
      std::min(shards > 1 ? kFewWorkers : 2 * kFewWorkers, RelaySlotVectors(layout));
  // With one peer a worker has one read in flight, and a long pipeline needs twice the blocks.
  const uint64_t usual = std::max<uint64_t>(kLinkBlocks / layout.ranks_per_host_link, 1);
  const uint64_t wanted =
      args.world == 2 ? std::clamp(shard / (kLongPipeline * most), usual, 2 * usual) : usual;
  const uint64_t blocks = std::min({wanted, uint64_t{layout.lanes}, DivideUp(shard, kFewWorkers)});
  const uint64_t rounds = DivideUp(shard, blocks * most);
  const uint64_t piece = DivideUp(shard, blocks * rounds * kLineVectors) * kLineVectors;
  return {static_cast<uint32_t>(blocks), static_cast<uint32_t>(piece),
          static_cast<uint32_t>(rounds)};
}

}  // namespace allfold::gpu
