// The arithmetic of the NCCL route, as pure functions.
#ifndef ALLFOLD_CORE_BACKENDS_NCCL_PLAN_H_
#define ALLFOLD_CORE_BACKENDS_NCCL_PLAN_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "core/call/call.h"

namespace allfold::nccl {

// Slots and shards start at multiples of this, which every element size divides.
inline constexpr uint64_t kGrain = 16;

// Scratch memory has one slot for each rank.
uint64_t SlotBytes(uint64_t scratch_bytes, int world_size);

struct Shard {
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

// The part of a chunk that `rank` reduces, perhaps empty. It fits a slot if the chunk fits all.
Shard ShardOf(uint64_t chunk_bytes, int world_size, int rank);

// Calls that make NCCL connect whatever later calls will use. No buffer exceeds `max_bytes`.
std::vector<Shape> WarmUpShapes(int world_size, uint64_t max_bytes, bool with_reductions);

// The rank that keeps `rank` waiting, given how many calls each has started: the first that did
// not answer, else the one furthest behind. kNoRank if all have got as far as `rank`.
int FindLateRank(const std::vector<std::optional<uint64_t>>& started, int rank);

}  // namespace allfold::nccl

#endif  // ALLFOLD_CORE_BACKENDS_NCCL_PLAN_H_
