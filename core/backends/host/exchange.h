// The protocol of the host back end's collectives: rounds in which every rank posts and all read.
//
// Each rank owns two slots in shared memory, and round e uses slot e % 2. A
// rank fills the slot, stores the stamp of e with release order, and loads every peer's stamp with
// acquire order until all say e. It may read their slots until it posts e + 1.
//
// - No slot is overwritten while it is read. A rank fills the slot of e + 2 only after it has seen
//   every peer's post of e + 1, which that peer made after its last read of e.
// - No stamp is mistaken. For the same reason a slot that is polled for e holds e, e - 2, or the
//   zeros that it started with, which no stamp equals. Stamps are only compared for equality and
//   2^32 is even, so the epoch may wrap.
// - No mismatch passes. A post carries its call's signature, each call has at least one round, and
//   every rank checks every post before it reads data. If any two disagree, both see it.
//   Signatures that agree make equal numbers of rounds.
// - No wake-up is lost. After posting, a rank fences: in Arm before it sleeps, or in Ring once it
//   has seen all posts. The last rank to do so sees all posts, and so rings. A rank that armed
//   earlier is woken by that, and one that arms later sees all posts itself. Each parity has its
//   own bell, so ranks that leave a round do not wake those that sleep in the next.
// - A peer's exit takes nothing away: posts stay in the segment while any rank maps it, and a wait
//   fails only if a post is still missing after the failure was seen.
// - No rank succeeds with data that changed as it was read. A call may read its peers' own buffers,
//   which they keep as they are until its last round. A rank that fails in that round says so
//   before it touches them again, and every rank looks for that after its reads and before its
//   post.
//
// A rank may answer in place: until its next post it may also overwrite a part of a peer's slot
// that only it reads. The peer finds the answer in its outbox after that round. A line then crosses
// between cores once for each load that it carries, and is in its writer's cache already.
//
// Two ranks trade their data areas every round: each writes where it has just read, so the lines
// are in its cache already. An area has one reader, and its writer leaves it alone from its own
// post until the reader's next, so the stamps order these accesses too.
#ifndef ALLFOLD_CORE_BACKENDS_HOST_EXCHANGE_H_
#define ALLFOLD_CORE_BACKENDS_HOST_EXCHANGE_H_

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/backends/host/presence.h"
#include "core/backends/messages/wait_times.h"
#include "core/base/health.h"
#include "core/call/signature.h"
#include "core/config/settings.h"

namespace allfold::host {

inline constexpr int kMaxWorldSize = 64;

// Two cache lines, since processors fetch them in pairs.
inline constexpr size_t kLineBytes = 128;

// The segment holds a common area, which ends with each rank's Presence, then each rank's two
// slots.
struct Layout {
  static constexpr size_t kCommonBytes = 8192;
  static constexpr size_t kPresenceOffset = kCommonBytes - kMaxWorldSize * sizeof(Presence);

  int world_size = 1;
  size_t slot_bytes = 0;  // A multiple of kLineBytes: a line of header, and a line for each rank.

  size_t RankBytes() const { return 2 * slot_bytes; }
  size_t RankOffset(int rank) const { return kCommonBytes + rank * RankBytes(); }
  size_t TotalBytes() const { return RankOffset(world_size); }
  std::span<Presence> Presences(std::byte* memory) const {
    return {reinterpret_cast<Presence*>(memory + kPresenceOffset), static_cast<size_t>(world_size)};
  }
};

class Exchange {
 public:
  struct Options {
    Layout layout;
    int rank = 0;
    uint32_t first_epoch = 0;  // The same on all ranks.
    bool spin = false;         // Whether every rank can have a core of its own.
  };

  // `memory` is aligned to kLineBytes, and is all zeros before any rank's first round.
  Exchange(std::byte* memory, const Options& options, const Settings& settings, Health& health,
           messages::WaitTimes& waits);

  int rank() const { return options_.rank; }
  int size() const { return options_.layout.world_size; }

  // The most bytes that a rank can post in a round.
  size_t capacity() const { return options_.layout.slot_bytes - kLineBytes; }

  // Starts a call that posts at most `bytes` a round. With `offers`, what the next round posts is
  // not the call's data, but where that is.
  void Begin(const Signature& signature, Algorithm algorithm, size_t bytes, bool offers = false) {
    signature_ = signature;
    algorithm_ = algorithm;
    bytes_ = bytes;
    offers_ = offers;
  }

  // Where to put this rank's data for the next round. With two ranks it is the peer's inbox: read
  // a byte of that before writing the same byte of this.
  std::byte* Outbox() const { return Data(rank(), epoch_ + 1); }

  // Posts the outbox and waits for all peers' posts. Fails Health and throws if it cannot.
  void Round();
  // The same, as the end of a call that has read the peers' own buffers.
  void RoundAfterReading();

  // Bit r is set if rank r made an offer in the latest round.
  uint64_t offered() const { return offered_; }

  // What `peer` posted in the latest round.
  std::byte* Inbox(int peer) const { return Data(peer, epoch_); }

 private:
  using Clock = std::chrono::steady_clock;

  struct Common;
  struct Header {
    std::atomic<uint64_t> stamp;
    Signature signature;
    Algorithm algorithm;
    bool offers;
  };
  // Data this small shares the stamp's cache line, and so arrives with it. More would make the
  // writer fight the polling readers for that line.
  static constexpr size_t kInlineBytes = 64 - sizeof(Header);

  std::byte* Slot(int rank, uint32_t epoch) const {
    const Layout& layout = options_.layout;
    return memory_ + layout.RankOffset(rank) + epoch % 2 * layout.slot_bytes;
  }
  std::byte* Data(int rank, uint32_t epoch) const {
    if (bytes_ <= kInlineBytes) return Slot(rank, epoch) + sizeof(Header);
    const bool trade = size() == 2;
    return (trade ? Slot(rank ^ static_cast<int>(epoch % 2), 0) : Slot(rank, epoch)) + kLineBytes;
  }
  Header& HeaderOf(int rank) const { return *reinterpret_cast<Header*>(Slot(rank, epoch_)); }
  Common& common() const { return *reinterpret_cast<Common*>(memory_); }
  uint64_t Stamp() const { return uint64_t{1} << 32 | epoch_; }

  // These move `missing` past the ranks that have posted, and say whether all have.
  bool Poll(int& missing) const;
  bool PollBriefly(int& missing) const;
  bool Spin(int& missing) const;

  void Sleep(int missing) const;
  // Bit r is set if rank r has not posted.
  uint64_t Absent() const;
  // Charges each of `peers` for as much of the time as it was absent.
  void Charge(uint64_t peers, Clock::time_point from, std::chrono::nanoseconds time) const;
  void Prefetch() const;
  [[noreturn]] void FailAfter(int quitter) const;
  [[noreturn]] void FailMismatch() const;
  [[noreturn]] void Fail(const Error& error) const;

  std::byte* memory_;
  Options options_;
  const Settings& settings_;
  Health& health_;
  messages::WaitTimes& waits_;
  uint32_t epoch_;  // Of the latest round.
  Signature signature_;
  Algorithm algorithm_ = Algorithm::kOneShot;
  size_t bytes_ = 0;
  bool offers_ = false;
  uint64_t offered_ = 0;
  Health::Subscription wake_on_failure_;
};

}  // namespace allfold::host

#endif  // ALLFOLD_CORE_BACKENDS_HOST_EXCHANGE_H_
