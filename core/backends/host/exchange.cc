#include "core/backends/host/exchange.h"

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/backends/host/doorbell.h"
#include "core/backends/messages/deadline.h"
#include "core/backends/messages/polling.h"
#include "core/base/stopwatch.h"
#include "kernels/host/prefetch.h"

namespace allfold::host {
namespace {

using messages::kInterruptPeriod;

constexpr size_t kPrefetchBytes = 1024;

std::vector<int> RanksOf(uint64_t set) {
  std::vector<int> ranks;
  for (; set != 0; set &= set - 1) ranks.push_back(std::countr_zero(set));
  return ranks;
}

}  // namespace

struct Exchange::Common {
  alignas(kLineBytes) std::array<Doorbell, 2> bells;
  alignas(kLineBytes) std::atomic<int32_t> quitter;  // One more than a rank whose buffers changed.
  // When each rank last began to sleep in a round of each parity. A sleeper is woken only by the
  // last post, and learns from these when the others came.
  alignas(kLineBytes) std::array<std::array<std::atomic<Clock::rep>, kMaxWorldSize>, 2> bedtimes;
};

Exchange::Exchange(std::byte* memory, const Options& options, const Settings& settings,
                   Health& health, messages::WaitTimes& waits)
    : memory_(memory),
      options_(options),
      settings_(settings),
      health_(health),
      waits_(waits),
      epoch_(options.first_epoch - 1),
      wake_on_failure_(health, [this](const Error& /*cause*/) {
        for (Doorbell& bell : common().bells) bell.Ring();
      }) {
  static_assert(sizeof(Common) <= Layout::kPresenceOffset);
  static_assert(std::atomic<uint64_t>::is_always_lock_free);
}

void Exchange::Round() {
  ++epoch_;
  Header& own = HeaderOf(rank());
  own.signature = signature_;
  own.algorithm = algorithm_;
  own.offers = offers_;
  offered_ = (std::exchange(offers_, false) ? uint64_t{1} : 0) << rank();
  own.stamp.store(Stamp(), std::memory_order_release);

  int missing = 0;
  if (!Poll(missing) && !(options_.spin && Spin(missing))) Sleep(missing);
  Prefetch();
  common().bells[epoch_ % 2].Ring();

  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    const Header& header = HeaderOf(peer);
    if (!signature_.AgreesWith(header.signature) || header.algorithm != algorithm_) FailMismatch();
    offered_ |= (header.offers ? uint64_t{1} : 0) << peer;
  }
}

void Exchange::RoundAfterReading() {
  std::atomic_thread_fence(std::memory_order_acquire);
  if (const int32_t quitter = common().quitter.load(std::memory_order_relaxed)) {
    FailAfter(quitter - 1);
  }
  try {
    Round();
  } catch (...) {
    common().quitter.store(rank() + 1, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    throw;
  }
}

bool Exchange::Poll(int& missing) const {
  for (; missing < size(); ++missing) {
    if (missing == rank()) continue;
    if (HeaderOf(missing).stamp.load(std::memory_order_acquire) != Stamp()) return false;
  }
  return true;
}

bool Exchange::PollBriefly(int& missing) const {
  // Fetches the later ranks' stamps side by side, where polling would miss on one after another.
  for (int peer = missing + 1; peer < size(); ++peer) __builtin_prefetch(&HeaderOf(peer));
  for (int poll = 0; poll < messages::kPollsBetweenClockReads; ++poll) {
    messages::Pause();
    if (Poll(missing)) return true;
  }
  return false;
}

bool Exchange::Spin(int& missing) const {
  if (PollBriefly(missing)) return true;
  const std::span<Presence> ranks = options_.layout.Presences(memory_);
  ranks[rank()].Locate();
  Clock::time_point now = Clock::now();
  for (const Clock::time_point end = now + messages::kSpinTime; now < end;) {
    if (ranks[rank()].SharesCpuWith(ranks[missing])) return false;
    if (PollBriefly(missing)) return true;
    const Clock::time_point from = std::exchange(now, Clock::now());
    Charge(Absent(), from, std::min<std::chrono::nanoseconds>(now - from, messages::kSpinTime));
  }
  return false;
}

void Exchange::Sleep(int missing) const {
  Doorbell& bell = common().bells[epoch_ % 2];
  Stopwatch stopwatch(kInterruptPeriod);
  messages::Deadline deadline(rank(), settings_.timeout);
  std::chrono::nanoseconds waited{0};
  std::chrono::nanoseconds next_interrupt_check = kInterruptPeriod;
  Clock::time_point from = Clock::now();
  common().bedtimes[epoch_ % 2][rank()].store(from.time_since_epoch().count(),
                                              std::memory_order_relaxed);
  do {
    const uint32_t ticket = bell.Arm();
    const bool failed = health_.failed();
    const uint64_t absent = Absent();
    if (absent == 0) return;
    if (failed) health_.Check();
    if (waited >= deadline.due()) {
      const std::vector<uint64_t> pulses = PulsesOf(options_.layout.Presences(memory_));
      if (const auto error = deadline.Judge(waited, RanksOf(absent), pulses)) Fail(*error);
    }
    if (waited >= next_interrupt_check) {
      if (settings_.interrupted && settings_.interrupted()) Fail(InterruptedError(rank()));
      next_interrupt_check = waited + kInterruptPeriod;
    }
    bell.Sleep(ticket, std::min(next_interrupt_check, deadline.due()) - waited);
    const std::chrono::nanoseconds before = std::exchange(waited, stopwatch.Elapsed());
    Charge(absent, from, waited - before);
    from = Clock::now();
  } while (!Poll(missing));
}

uint64_t Exchange::Absent() const {
  uint64_t absent = 0;
  for (int peer = 0; peer < size(); ++peer) {
    const bool posted = HeaderOf(peer).stamp.load(std::memory_order_acquire) == Stamp();
    absent |= (posted ? uint64_t{0} : 1) << peer;
  }
  return absent;
}

void Exchange::Charge(uint64_t peers, Clock::time_point from, std::chrono::nanoseconds time) const {
  for (; peers != 0; peers &= peers - 1) {
    const int peer = std::countr_zero(peers);
    const Clock::duration bedtime(
        common().bedtimes[epoch_ % 2][peer].load(std::memory_order_relaxed));
    const std::chrono::nanoseconds until = bedtime - from.time_since_epoch();
    waits_.Charge(peer, until.count() >= 0 ? std::min(until, time) : time);
  }
}

// Takes the start of the next outbox out of the peers' caches now, off the next round's critical
// path. The hardware's own prefetcher does the rest.
void Exchange::Prefetch() const {
  if (bytes_ <= kInlineBytes) return;
  const size_t bytes = std::min(bytes_, kPrefetchBytes);
  for (size_t at = 0; at < bytes; at += 64) PrefetchForWriting(Outbox() + at);
}

// The cause is on its way from that rank, and all ranks are to report the same one.
void Exchange::FailAfter(int quitter) const {
  constexpr std::chrono::nanoseconds kPatience = std::chrono::seconds(1);
  Doorbell& bell = common().bells[0];
  for (Stopwatch stopwatch(kInterruptPeriod); stopwatch.Elapsed() < kPatience;) {
    const uint32_t ticket = bell.Arm();
    health_.Check();
    bell.Sleep(ticket, kInterruptPeriod);
  }
  Fail({ErrorCode::kPeerLost,
        "rank " + std::to_string(quitter) + " gave up in the middle of a call", quitter});
}

void Exchange::FailMismatch() const {
  std::vector<std::optional<Signature>> calls;
  bool agreed = true;
  for (int peer = 0; peer < size(); ++peer) {
    calls.emplace_back(HeaderOf(peer).signature);
    agreed = agreed && signature_.AgreesWith(HeaderOf(peer).signature);
  }
  if (!agreed) Fail(MismatchError(rank(), calls));
  Fail({ErrorCode::kMismatch,
        "the ranks chose different algorithms for one call; give every rank the same options"});
}

void Exchange::Fail(const Error& error) const { throw Error(health_.Fail(error)); }

}  // namespace allfold::host
