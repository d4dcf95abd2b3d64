#include "core/backends/nccl/plan.h"

#include <algorithm>

#include "core/base/error.h"

namespace allfold::nccl {

uint64_t SlotBytes(uint64_t scratch_bytes, int world_size) {
  return scratch_bytes / world_size / kGrain * kGrain;
}

Shard ShardOf(uint64_t chunk_bytes, int world_size, int rank) {
  const uint64_t round = kGrain * world_size;
  const uint64_t full = (chunk_bytes + round - 1) / round * kGrain;
  const uint64_t offset = std::min(full * rank, chunk_bytes);
  return {.offset = offset, .bytes = std::min(full, chunk_bytes - offset)};
}

// NCCL connects a pair of ranks at their first send, and each of its algorithms, with all of its
// protocols, at first use. It picks the algorithm by collective and size, and by whether a switch
// can do the arithmetic, which it can for a sum but not for a product.
std::vector<Shape> WarmUpShapes(int world_size, uint64_t max_bytes, bool with_reductions) {
  const auto ranks = static_cast<uint64_t>(world_size);
  std::vector<Shape> shapes = {
      {.collective = Collective::kAllToAllTranspose, .count = ranks * kGrain, .columns = kGrain},
      {.collective = Collective::kBroadcast, .count = kGrain},
      {.collective = Collective::kBarrier},
  };
  for (const uint64_t bytes : {2 << 10, 32 << 10, 512 << 10, 8 << 20}) {
    const uint64_t part = std::max<uint64_t>(std::min(bytes, max_bytes) / sizeof(float) / ranks, 1);
    const auto add = [&](Collective collective, ReduceOp op, uint64_t count) {
      shapes.push_back(
          {.collective = collective, .dtype = DType::kFloat32, .op = op, .count = count});
    };
    add(Collective::kAllGather, ReduceOp::kSum, part);
    if (with_reductions) {
      add(Collective::kReduce, ReduceOp::kSum, part * ranks);
      add(Collective::kReduceScatter, ReduceOp::kSum, part);
      add(Collective::kAllReduce, ReduceOp::kSum, part * ranks);
      add(Collective::kAllReduce, ReduceOp::kProd, part * ranks);
    }
    if (bytes >= max_bytes) break;
  }
  return shapes;
}

int FindLateRank(const std::vector<std::optional<uint64_t>>& started, int rank) {
  // An empty optional is less than any number.
  const auto last = std::ranges::min_element(started);
  return *last < started[rank] ? static_cast<int>(last - started.begin()) : kNoRank;
}

}  // namespace allfold::nccl
