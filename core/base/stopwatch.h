// Times a wait for a peer. Time in which this process was itself stopped, by a signal, a debugger
// or a freezer, is no evidence against the peer, which may have been stopped too, and does not
// count.
//
// Without a signal handler a stop shows only as a late wake-up. So a wait reads the stopwatch at
// least once in a stated period, and no gap between two readings counts for much more than that.
#ifndef ALLFOLD_CORE_BASE_STOPWATCH_H_
#define ALLFOLD_CORE_BASE_STOPWATCH_H_

#include <algorithm>
#include <chrono>
#include <utility>

namespace allfold {

// How often a thread that has nothing to do looks for graph replays that have stalled. The host is
// not told of a replay, so it must look, and a timeout is noticed up to this much late.
inline std::chrono::milliseconds IdlePeriod(std::chrono::nanoseconds timeout) {
  using std::chrono::milliseconds;
  return std::clamp(std::chrono::ceil<milliseconds>(timeout / 4), milliseconds(20),
                    milliseconds(2000));
}

class Stopwatch {
 public:
  // Starts at once. `period` is the longest that the wait means to sleep between two readings.
  explicit Stopwatch(std::chrono::nanoseconds period) : longest_gap_(period + kSlack) {}

  std::chrono::nanoseconds Elapsed() {
    const Clock::time_point previous = std::exchange(read_, Clock::now());
    return elapsed_ += std::min<std::chrono::nanoseconds>(read_ - previous, longest_gap_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  // What a busy machine may add to a sleep.
  static constexpr std::chrono::milliseconds kSlack{100};

  std::chrono::nanoseconds longest_gap_;
  std::chrono::nanoseconds elapsed_{};
  Clock::time_point read_ = Clock::now();
};

}  // namespace allfold

#endif  // ALLFOLD_CORE_BASE_STOPWATCH_H_
