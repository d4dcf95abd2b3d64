// Pushes vectors to peers with no flag and no fence.
//
// An 8-byte word of a mailbox is empty while its top 32 bits are all set. The sender stores a
// vector there, and the receiver polls until neither of its words is empty, so each proves its own
// arrival. The receiver then empties it. A mailbox is next written two calls later, which lane.h
// shows to be after that, or in the next round of this call, which follows a barrier.
//
// A data word that looks empty is sent with bit 32 cleared. To reduce a type that is kEscapable
// that is enough, as it only turns one NaN into another. Where every bit matters, a vector with a
// word of that form, changed or not, is followed by an escape byte that says which words were
// changed. The byte proves its own arrival in the same way.
#ifndef ALLFOLD_KERNELS_CUDA_MAILBOX_H_
#define ALLFOLD_KERNELS_CUDA_MAILBOX_H_

#include <cstdint>

#include "kernels/cuda/case.h"
#include "kernels/cuda/lane.h"
#include "kernels/cuda/layout.h"
#include "kernels/cuda/machine.h"

namespace allfold::gpu {

template <typename Case>
class Mailbox {
 public:
  static constexpr int kSlots = Case::kSlots;
  static constexpr int kBatch = Case::kBatch;

  ALLFOLD_DEVICE Mailbox(const Args& args, Lane& lane, bool every_bit)
      : layout_(args.layout),
        lane_(lane),
        every_bit_(every_bit),
        inbox_(Pinned(BlockIndex() * layout_.lane_bytes + kMailboxOffset +
                      Place(WorkerIndex()) * kVecBytes)),
        outbox_(Pinned(inbox_ + lane.rank() * kWarpSize * kVecBytes)) {}

  // To the rank `distance` on.
  ALLFOLD_DEVICE void Send(int distance, uint32_t index, Vec value) const {
    const Vec sent = {Escaped(value.lo), Escaped(value.hi)};
    StoreRelaxed(VectorAt(distance, outbox_, index), sent, lane_.hint());
    if (HasEscape(sent)) {
      const int changed = (sent.lo != value.lo ? 1 : 0) | (sent.hi != value.hi ? 2 : 0);
      StoreRelaxed(EscapeAt(distance, Position(index) + lane_.rank() * kWarpSize),
                   static_cast<uint8_t>(changed));
    }
  }

  ALLFOLD_DEVICE void SendToAll(uint32_t index, Vec value) const {
    ALLFOLD_UNROLL
    for (int distance = 1; distance < kSlots; ++distance) {
      if (distance < lane_.world()) Send(distance, index, value);
    }
  }

  // For the batch that starts at `index`, sets values[k][peer] wherever wanted(k, peer), with all
  // the loads in flight together. False if the thread gave up.
  template <typename Wanted>
  ALLFOLD_DEVICE bool Receive(uint32_t index, Wanted wanted, Vec (&values)[kBatch][kSlots]) {
    const uint32_t position = Position(index);
    Vec* const inbox = Pinned(VectorAt(0, inbox_, index));
    const auto for_each = [&](auto action) {
      ALLFOLD_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        ALLFOLD_UNROLL
        for (int peer = 0; peer < kSlots; ++peer) {
          if (peer < lane_.world() && peer != lane_.rank() && wanted(k, peer)) {
            action(values[k][peer], peer, k * Case::kWorkers * lane_.world() + peer * kWarpSize);
          }
        }
      }
    };
    const auto missing = [&] {
      int rank = 0;
      for_each(
          [&](Vec value, int peer, uint32_t) { rank = Top(value) == kEmptyTop ? peer : rank; });
      return rank;
    };

    for (Watchdog watchdog;;) {
      for_each(
          [&](Vec& value, int, uint32_t at) { value = LoadRelaxed(inbox + at, lane_.hint()); });
      uint32_t top = 0;
      for_each([&](Vec value, int, uint32_t) { top = Max(top, Top(value)); });
      if (top != kEmptyTop) break;
      if (!lane_.KeepWaitingFor(watchdog, missing)) return false;
    }
    for_each([&](Vec& value, int peer, uint32_t at) {
      StoreRelaxed(inbox + at, {kEmpty, kEmpty}, lane_.hint());
      if (HasEscape(value)) Unescape(peer, position + at, value);
    });
    return !every_bit_ || lane_.ok();
  }

  // Where one vector comes from, if from anywhere.
  struct Source {
    int peer = -1;
    uint32_t index = 0;
  };

  // Like Receive, but sets each value from a source of its own. It is not for every bit.
  template <int kCount>
  ALLFOLD_DEVICE bool ReceiveEach(const Source (&sources)[kCount], Vec (&values)[kCount]) {
    Vec* places[kCount] = {};
    const auto for_each = [&](auto action) {
      ALLFOLD_UNROLL
      for (int k = 0; k < kCount; ++k) {
        if (sources[k].peer >= 0) action(k);
      }
    };
    for_each([&](int k) {
      places[k] = Pinned(VectorAt(0, inbox_, sources[k].index) + sources[k].peer * kWarpSize);
    });
    for (Watchdog watchdog;;) {
      for_each([&](int k) { values[k] = LoadRelaxed(places[k], lane_.hint()); });
      int missing = -1;
      for_each([&](int k) { missing = Top(values[k]) == kEmptyTop ? sources[k].peer : missing; });
      if (missing < 0) break;
      if (!lane_.KeepWaiting(watchdog, missing)) return false;
    }
    for_each([&](int k) { StoreRelaxed(places[k], {kEmpty, kEmpty}, lane_.hint()); });
    return true;
  }

 private:
  static constexpr uint32_t kEmptyTop = kEmpty >> 32;
  static constexpr uint32_t kEscapedTop = kEmptyTop - 1;
  static constexpr uint8_t kEmptyByte = 0xff;
  static constexpr uint32_t kVecBytes = sizeof(Vec);

  static ALLFOLD_DEVICE uint32_t Max(uint32_t a, uint32_t b) { return a < b ? b : a; }
  static ALLFOLD_DEVICE uint32_t Top(Vec value) { return Max(value.lo >> 32, value.hi >> 32); }
  static ALLFOLD_DEVICE uint64_t Escaped(uint64_t word) {
    auto halves = BitCast<Elements<uint32_t, 2>>(word);
    halves.at[1] = halves.at[1] < kEscapedTop ? halves.at[1] : kEscapedTop;
    return BitCast<uint64_t>(halves);
  }
  ALLFOLD_DEVICE bool HasEscape(Vec sent) const { return every_bit_ && Top(sent) == kEscapedTop; }

  ALLFOLD_DEVICE void Unescape(int peer, uint32_t position, Vec& value) {
    uint8_t* const escape = EscapeAt(0, position);
    for (Watchdog watchdog; lane_.ok(); lane_.KeepWaiting(watchdog, peer)) {
      const uint64_t changed = LoadRelaxed(escape);
      if (changed == kEmptyByte) continue;
      StoreRelaxed(escape, kEmptyByte);
      value = {value.lo | (changed & 1) << 32, value.hi | (changed >> 1) << 32};
      return;
    }
  }

  // Of rank 0's vector. The senders' are interleaved, so they are at fixed offsets from it.
  ALLFOLD_DEVICE uint32_t Position(uint32_t index) const {
    return lane_.parity() * layout_.slot_vectors * lane_.world() + Place(index);
  }
  ALLFOLD_DEVICE uint32_t Place(uint32_t index) const {
    return (index - index % kWarpSize) * lane_.world() + index % kWarpSize;
  }
  // For the worker's own index, little is left to work out once the parity is known.
  ALLFOLD_DEVICE Vec* VectorAt(int distance, uint32_t box, uint32_t index) const {
    const uint32_t further = (Position(index) - Place(WorkerIndex())) * kVecBytes;
    return reinterpret_cast<Vec*>(lane_.Workspace(distance) + (box + further));
  }
  ALLFOLD_DEVICE uint8_t* EscapeAt(int distance, uint32_t position) const {
    return lane_.At<uint8_t>(distance, layout_.escapes_offset + position);
  }

  const Layout& layout_;
  Lane& lane_;
  bool every_bit_;
  // Where in a workspace rank 0's vector and this rank's are, for the worker's index and parity 0.
  uint32_t inbox_;
  uint32_t outbox_;
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_MAILBOX_H_
