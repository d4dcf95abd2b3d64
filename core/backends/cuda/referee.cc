#include "core/backends/cuda/referee.h"

#include <algorithm>
#include <atomic>

namespace allfold::cuda {
namespace {

constexpr uint32_t kAllWaits = (1U << gpu::kWaitCount) - 1;
constexpr std::chrono::milliseconds kPromptly(10);
constexpr std::chrono::milliseconds kJitter(10);  // Between the readings of two clocks.
constexpr std::chrono::milliseconds kQuiet(500);  // Kernels that still wait ask sooner than this.

}  // namespace

Referee::Referee(gpu::Status& status, Duration timeout)
    : status_(status), timeout_(timeout), period_(IdlePeriod(timeout)) {
  std::atomic_ref(status_.deferred).store(kAllWaits);
}

Referee::~Referee() { std::atomic_ref(status_.deferred).store(0); }

void Referee::AnswerIfAsked() {
  const auto is_set = [](uint32_t& word) {
    return std::atomic_ref(word).load(std::memory_order_relaxed) != 0;
  };
  if (std::ranges::any_of(status_.overdue, is_set)) Tick();
}

std::chrono::milliseconds Referee::Tick() {
  const std::scoped_lock lock(mutex_);
  const Duration now = stopwatch_.Elapsed();
  if (const Duration lost = Clock::now() - start_ - now - stopped_; lost > kJitter) {
    stopped_ += lost;
    owed_ = std::min(owed_ + lost, timeout_);
    resumed_ = now;
  } else if (now - resumed_ > timeout_) {
    owed_ = {};
  }

  std::optional<int> first;
  for (int wait = gpu::kWaitCount; wait-- > 0;) {
    if (std::atomic_ref(status_.overdue[wait]).exchange(0) != 0) first = wait;
  }
  if (first) {
    asked_ = now;
    // Fixed at the first asking, so that a job that is stopped again and again still times out.
    if (!answer_at_) answer_at_ = now + owed_;
    if (now >= *answer_at_)
      std::atomic_ref(status_.deferred).store(kAllWaits << (*first + 1) & kAllWaits);
  } else if (answer_at_ && now - asked_ > kQuiet) {
    answer_at_.reset();
    std::atomic_ref(status_.deferred).store(kAllWaits);
  }
  return answer_at_ ? kPromptly : period_;
}

}  // namespace allfold::cuda
