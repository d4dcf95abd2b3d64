#include "core/backends/host/exchange.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <optional>
#include <vector>

#include "core/backends/host/doorbell.h"
#include "core/base/stopwatch.h"

namespace allfold::host {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than a wake-up takes. Otherwise two ranks could take turns to sleep for good.
constexpr auto kSpinTime = std::chrono::microseconds(100);
constexpr int kPollsBetweenClockReads = 64;
constexpr std::chrono::nanoseconds kInterruptPeriod = std::chrono::milliseconds(25);
constexpr size_t kPrefetchBytes = 1024;

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

void PrefetchForWriting(const std::byte* line) {
#ifdef __x86_64__
  asm volatile("prefetchw %0" : : "m"(*line));  // The builtin needs a compiler flag for this.
#else
  __builtin_prefetch(line, 1);
#endif
}

}  // namespace

struct Exchange::Common {
  alignas(kLineBytes) std::array<Doorbell, 2> bells;
  // One more than the CPU on which each rank last had to wait long.
  alignas(kLineBytes) std::array<std::atomic<int32_t>, kMaxWorldSize> cpus;
};

Exchange::Exchange(std::byte* memory, const Options& options, const Settings& settings,
                   Health& health)
    : memory_(memory),
      options_(options),
      settings_(settings),
      health_(health),
      epoch_(options.first_epoch - 1),
      wake_on_failure_(health, [this](const Error& /*cause*/) {
        for (Doorbell& bell : common().bells) bell.Ring();
      }) {
  static_assert(sizeof(Common) <= Layout::kCommonBytes);
  static_assert(std::atomic<uint64_t>::is_always_lock_free);
}

void Exchange::Round() {
  ++epoch_;
  Header& own = HeaderOf(rank());
  own.signature = signature_;
  own.algorithm = algorithm_;
  own.stamp.store(Stamp(), std::memory_order_release);

  int missing = 0;
  if (!Poll(missing) && !(options_.spin && Spin(missing))) Sleep(missing);
  Prefetch();
  common().bells[epoch_ % 2].Ring();

  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    const Header& header = HeaderOf(peer);
    if (!signature_.AgreesWith(header.signature) || header.algorithm != algorithm_) FailMismatch();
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
  for (int poll = 0; poll < kPollsBetweenClockReads; ++poll) {
    Pause();
    if (Poll(missing)) return true;
  }
  return false;
}

bool Exchange::Spin(int& missing) const {
  if (PollBriefly(missing)) return true;
  const int32_t cpu = sched_getcpu() + 1;
  auto& cpus = common().cpus;
  if (cpus[rank()].load(std::memory_order_relaxed) != cpu) {
    cpus[rank()].store(cpu, std::memory_order_relaxed);
  }
  const Clock::time_point end = Clock::now() + kSpinTime;
  do {
    // On a busy machine the missing rank may be queued behind this one.
    if (cpu != 0 && cpus[missing].load(std::memory_order_relaxed) == cpu) return false;
    if (PollBriefly(missing)) return true;
  } while (Clock::now() < end);
  return false;
}

void Exchange::Sleep(int missing) const {
  Doorbell& bell = common().bells[epoch_ % 2];
  Stopwatch stopwatch(kInterruptPeriod);
  std::chrono::nanoseconds waited{0};
  std::chrono::nanoseconds next_interrupt_check = kInterruptPeriod;
  do {
    const uint32_t ticket = bell.Arm();
    const bool failed = health_.failed();
    if (Poll(missing)) return;
    if (failed) health_.Check();
    if (waited >= settings_.timeout) Fail(TimeoutError(rank(), missing, settings_.timeout));
    if (waited >= next_interrupt_check) {
      if (settings_.interrupted && settings_.interrupted()) Fail(InterruptedError(rank()));
      next_interrupt_check = waited + kInterruptPeriod;
    }
    bell.Sleep(ticket, std::min(next_interrupt_check, settings_.timeout) - waited);
    waited = stopwatch.Elapsed();
  } while (!Poll(missing));
}

// Takes the start of the next outbox out of the peers' caches now, off the next round's critical
// path. The hardware's own prefetcher does the rest.
void Exchange::Prefetch() const {
  if (bytes_ <= kInlineBytes) return;
  const size_t bytes = std::min(bytes_, kPrefetchBytes);
  for (size_t at = 0; at < bytes; at += 64) PrefetchForWriting(Outbox() + at);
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
