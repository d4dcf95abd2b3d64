// The other collectives. Each is one push, of one part for each peer, and they differ only in where
// the parts come from and where they go. With no bytes it is the barrier.
#ifndef ALLFOLD_KERNELS_CUDA_EXCHANGE_H_
#define ALLFOLD_KERNELS_CUDA_EXCHANGE_H_

#include <cstdint>

#include "kernels/cuda/push.h"
#include "kernels/cuda/tile.h"

namespace allfold::gpu {

ALLFOLD_DEVICE bool Receives(const Args& args, int rank) {
  return args.receiver < 0 || rank == args.receiver;
}

// The part of the input that is meant for `receiver`.
ALLFOLD_DEVICE Span<false> PartFor(const Args& args, int receiver, const Tile& tile) {
  return Span<false>(args.input + receiver * args.input_stride, args.bytes).From(tile.first);
}

ALLFOLD_DEVICE void SendParts(const Args& args, const Lane& lane, const Mailbox<General>& mailbox,
                              const Tile& tile) {
  ForEachBatch<General>(tile.vectors, [&](uint32_t i) {
    Vec values[kMaxRanks];
    ALLFOLD_UNROLL
    for (int distance = 1; distance < kMaxRanks; ++distance) {
      if (distance >= lane.world()) break;
      values[distance] = PartFor(args, lane.RankAt(distance), tile).Get(i);
    }
    ALLFOLD_UNROLL
    for (int distance = 1; distance < kMaxRanks; ++distance) {
      if (distance >= lane.world()) break;
      if (Receives(args, lane.RankAt(distance))) mailbox.Send(distance, i, values[distance]);
    }
    return true;
  });
}

// Runs action(tile) for each round, with a barrier between two uses of the mailbox.
template <typename Action>
ALLFOLD_DEVICE void ForEachRound(const Args& args, Lane& lane, Action action) {
  uint32_t round = 0;
  do {
    if (lane.ok()) action(Tile(args, round, 1));
  } while (++round < args.cut.rounds && lane.Barrier());
}

// Also the reduction to a root, where the one part is the whole input.
struct ReduceScatter {
  static constexpr uint32_t kWorkers = General::kWorkers;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    Lane lane(args, shared, args.world);
    Mailbox<General> mailbox(args, lane, General::NeedsEveryBit(args));
    lane.Enter();
    ForEachRound(args, lane, [&](const Tile& tile) {
      if (!Receives(args, args.rank)) return SendParts(args, lane, mailbox, tile);
      const Span<false> output = Span<false>(args.output, args.bytes).From(tile.first);
      Push<General> push(args, mailbox, PartFor(args, args.rank, tile), tile.vectors);
      SendParts(args, lane, mailbox, tile);
      push.ReduceAll([&](int, uint32_t at, Vec result) { output.Set(at, result); });
    });
    lane.Leave([&] {
      if (Receives(args, args.rank)) PoisonTiles<false>(args, 1);
    });
  }
};

// The collectives that only move data. A part is made of rows, and the output interleaves the
// senders' rows. In all but the transpose a part is a single row.
struct Copy {
  static constexpr uint32_t kWorkers = General::kWorkers;

  static ALLFOLD_DEVICE void Run(const Args& args, Shared& shared) {
    Lane lane(args, shared, args.world);
    Mailbox<General> mailbox(args, lane, true);
    lane.Enter();
    ForEachRound(args, lane, [&](const Tile& tile) {
      if (Sends(args, args.rank)) SendParts(args, lane, mailbox, tile);
      if (!Receives(args, args.rank)) return;
      ForEachBatch<General>(tile.vectors, [&](uint32_t i) {
        const Vec own = Sends(args, args.rank) ? PartFor(args, args.rank, tile).Get(i) : Vec{};
        Vec values[1][kMaxRanks];
        ALLFOLD_UNROLL
        for (Vec& value : values[0]) value = own;
        if (!mailbox.Receive(i, [&](int, int peer) { return Sends(args, peer); }, values)) {
          return false;
        }
        const Place place(args, tile.first + i);
        ALLFOLD_UNROLL
        for (int sender = 0; sender < kMaxRanks; ++sender) {
          if (Sends(args, sender)) place.Put(args, sender, values[0][sender]);
        }
        return true;
      });
    });
    lane.Leave([&] { Poison(args); });
  }

  static ALLFOLD_DEVICE bool Sends(const Args& args, int rank) {
    return args.root < 0 ? rank < args.world : rank == args.root;
  }

  // Stores a vector that may run over the ends of rows. `gap` bytes lie between a sender's rows.
  static ALLFOLD_DEVICE_COLD void PutBytes(char* to, uint64_t column, uint64_t row_bytes,
                                           uint64_t gap, uint32_t size, Vec value) {
    for (uint32_t i = 0; i < size; ++i) {
      *to++ = static_cast<char>(ByteOf(value, i));
      if (++column == row_bytes) {
        column = 0;
        to += gap;
      }
    }
  }

  // Where one vector of a part belongs.
  struct Place {
    ALLFOLD_DEVICE Place(const Args& args, uint64_t index)
        : size(Min(args.bytes - index * sizeof(Vec), sizeof(Vec))),
          row(args.row_bytes == args.bytes ? 0 : index * sizeof(Vec) / args.row_bytes),
          column(index * sizeof(Vec) - row * args.row_bytes) {}

    ALLFOLD_DEVICE void Put(const Args& args, int sender, Vec value) const {
      const uint64_t output_row = args.root < 0 ? row * args.world + sender : 0;
      char* const to = args.output + output_row * args.row_bytes + column;
      if (column + sizeof(Vec) <= args.row_bytes &&
          reinterpret_cast<uintptr_t>(to) % sizeof(Vec) == 0) {
        Store(reinterpret_cast<Vec*>(to), value);
      } else {
        PutBytes(to, column, args.row_bytes, (args.world - 1) * args.row_bytes, size, value);
      }
    }

    uint32_t size;
    uint64_t row;
    uint64_t column;
  };

  static ALLFOLD_DEVICE_COLD void Poison(const Args& args) {
    if (!Is<kNanFilled>(args.dtype) || !Receives(args, args.rank)) return;
    for (uint32_t round = 0; round < args.cut.rounds; ++round) {
      const Tile tile(args, round, 1);
      for (uint32_t i = ThreadIndex(); i < tile.vectors; i += ThreadCount()) {
        const Place place(args, tile.first + i);
        ALLFOLD_NO_UNROLL
        for (int sender = 0; sender < args.world; ++sender) {
          if (Sends(args, sender)) place.Put(args, sender, {kEmpty, kEmpty});
        }
      }
    }
  }
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_EXCHANGE_H_
