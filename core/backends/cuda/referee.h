// Decides when a kernel that has waited for the timeout may give up.
//
// A kernel's clock runs on while its process is stopped, perhaps with the whole job. So it only
// asks. The answer is yes at once, unless the process was lately stopped: then the peers first get
// that time back, up to one timeout. Without a referee, kernels go by their own clock.
#ifndef ALLFOLD_CORE_BACKENDS_CUDA_REFEREE_H_
#define ALLFOLD_CORE_BACKENDS_CUDA_REFEREE_H_

#include <chrono>
#include <mutex>
#include <optional>

#include "core/base/stopwatch.h"
#include "kernels/cuda/layout.h"

namespace allfold::cuda {

// Thread-safe.
class Referee {
 public:
  using Duration = std::chrono::nanoseconds;

  Referee(gpu::Status& status, Duration timeout);
  Referee(const Referee&) = delete;
  Referee& operator=(const Referee&) = delete;
  ~Referee();

  // Costs a few loads unless a kernel is asking.
  void AnswerIfAsked();

  // Answers, and notices stops. Returns when to call it again.
  std::chrono::milliseconds Tick();

 private:
  using Clock = std::chrono::steady_clock;

  gpu::Status& status_;
  const Duration timeout_;
  const std::chrono::milliseconds period_;

  // Times are the stopwatch's.
  std::mutex mutex_;
  Stopwatch stopwatch_{period_};
  const Clock::time_point start_ = Clock::now();
  Duration stopped_{};  // In all.
  Duration owed_{};     // What of that may have fallen into a wait that is still going on.
  Duration resumed_{};  // After the latest stop.
  Duration asked_{};    // The latest time.
  std::optional<Duration> answer_at_;  // While kernels are asking.
};

}  // namespace allfold::cuda

#endif  // ALLFOLD_CORE_BACKENDS_CUDA_REFEREE_H_
