// Which part of a message a block handles.
#ifndef ALLFOLD_KERNELS_CUDA_TILE_H_
#define ALLFOLD_KERNELS_CUDA_TILE_H_

#include <cstdint>

#include "kernels/cuda/case.h"
#include "kernels/cuda/lane.h"
#include "kernels/cuda/span.h"

namespace allfold::gpu {

// The run of a message's vectors that this block handles in one round: `shards` pieces, of which
// the last ones may be short or empty. It depends only on values that all ranks agree on.
struct Tile {
  ALLFOLD_DEVICE Tile(const Args& args, uint32_t round, uint32_t shards)
      : first((uint64_t{round} * BlockCount() + BlockIndex()) * (shards * args.cut.piece)) {
    const uint64_t total = VectorsIn(args.bytes);
    vectors = first < total ? Min(total - first, shards * args.cut.piece) : 0;
  }

  // The only round of a message that fits the mailboxes, in fewer instructions.
  ALLFOLD_DEVICE Tile(const Args& args, uint32_t shards) {
    const uint32_t size = shards * args.cut.piece;
    const uint32_t start = BlockIndex() * size;
    const uint32_t rest = (static_cast<uint32_t>(args.bytes) + 15) / 16 - start;
    first = start;
    vectors = rest < size ? rest : size;
  }

  ALLFOLD_DEVICE uint32_t VectorsOfShard(const Cut& cut, int rank) const {
    const uint32_t start = rank * cut.piece;
    const uint32_t rest = start < vectors ? vectors - start : 0;
    return rest < cut.piece ? rest : cut.piece;
  }

  uint64_t first;
  uint32_t vectors;
};

// The part of a round's tile that this rank reduces.
template <typename Case>
struct Shard {
  Shard() = default;
  ALLFOLD_DEVICE Shard(const Args& args, uint32_t round) {
    const Tile tile(args, round, Case::World(args));
    offset = (tile.first + uint64_t{args.cut.piece} * args.rank) * sizeof(Vec);
    bytes = args.bytes - offset;
    vectors = tile.VectorsOfShard(args.cut, args.rank);
  }

  ALLFOLD_DEVICE Span<Case::kWhole> Of(const char* buffer) const {
    return {buffer + offset, bytes};
  }

  // Reduces get(rank, i) over the ranks, and calls set(i, result), for each i of a batch.
  template <typename Get, typename Set>
  ALLFOLD_DEVICE void ReduceBatch(const Args& args, uint32_t index, Get get, Set set) const {
    Vec values[Case::kBatch][Case::kSlots] = {};
    ForBatch<Case>(index, vectors, [&](int k, uint32_t i) {
      ALLFOLD_UNROLL
      for (int rank = 0; rank < Case::kSlots; ++rank) {
        if (rank < Case::World(args)) values[k][rank] = get(rank, i);
      }
    });
    ForBatch<Case>(index, vectors,
                   [&](int k, uint32_t i) { set(i, Case::Reduce(values[k], args)); });
  }

  uint64_t offset = 0;  // In a buffer, which has `bytes` from there on.
  uint64_t bytes = 0;
  uint32_t vectors = 0;
};

// Fills this block's tiles of a float output with NaN.
template <bool kWhole>
ALLFOLD_DEVICE_COLD void PoisonTiles(const Args& args, uint32_t shards) {
  if (!Is<kNanFilled>(args.dtype)) return;
  ALLFOLD_NO_UNROLL
  for (uint32_t round = 0; round < args.cut.rounds; ++round) {
    const Tile tile(args, round, shards);
    Span<kWhole>(args.output, args.bytes).From(tile.first).Poison(tile.vectors);
  }
}

// For one batch of each peer's shard, calls
// action(k, the peer's distance, the index in its shard, the index in the tile).
template <typename Case, typename Action>
ALLFOLD_DEVICE void ForPeersShards(const Args& args, const Lane& lane, const Tile& tile,
                                   uint32_t index, Action action) {
  ForBatch<Case>(index, args.cut.piece, [&](int k, uint32_t i) {
    ALLFOLD_UNROLL
    for (int distance = 1; distance < Case::kSlots; ++distance) {
      const uint32_t at = lane.RankAt(distance) * args.cut.piece + i;
      if (distance < lane.world() && at < tile.vectors) action(k, distance, i, at);
    }
  });
}

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_TILE_H_
