// A channel's connections, which all lead to rank 0, and the thread that serves them.
#ifndef ALLFOLD_CORE_BOOTSTRAP_STAR_H_
#define ALLFOLD_CORE_BOOTSTRAP_STAR_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "core/bootstrap/channel.h"
#include "core/bootstrap/descriptor.h"
#include "core/bootstrap/link.h"
#include "core/bootstrap/tally.h"

namespace allfold::bootstrap {

// The public functions are Channel's. Rank 0's thread completes steps and relays news, whatever
// rank 0's caller is doing.
class Star {
 public:
  Star(int rank, int size, std::vector<Link> links, const ChannelOptions& options);
  Star(const Star&) = delete;
  Star& operator=(const Star&) = delete;
  ~Star();

  // Waits for `extra` longer than the timeout.
  std::vector<std::string> AllGather(std::string_view topic, std::string_view bytes,
                                     Clock::duration extra = {});
  void Contribute(std::string_view topic, std::string_view bytes);
  void SetTick(Tick tick);
  void CountCall() {
    calls_.store(calls_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }
  void SetProgress(uint64_t progress) { progress_.store(progress, std::memory_order_relaxed); }
  std::vector<std::optional<uint64_t>> Survey(std::chrono::nanoseconds patience);

 private:
  struct Departure {
    int rank;
    int64_t calls;
  };

  void Wake() const;
  void Run();
  // Waits for the connections and serves them. Returns false once the star is being destroyed.
  bool Turn();
  void RunTick();
  std::chrono::milliseconds UntilTick();

  // These need `mutex_`, and throw what must fail the communicator.
  void Offer(std::string_view topic, std::string_view bytes, bool waits);
  void Await(std::unique_lock<std::mutex>& lock, std::string_view topic, Clock::duration extra);
  void Receive(int peer);
  void Handle(int peer, Message& message);
  void Count(int rank, Message& contribution);
  void NoteDeparture(int peer, const Message& goodbye);
  void AnswerSurvey(int peer, const Message& survey);
  void RouteProgress(int peer, const Message& progress);
  void Broadcast(const Message& message);
  void AnnounceFailure();
  std::optional<int> Backlogged() const;

  const int rank_;
  const int size_;
  const ChannelOptions options_;
  const Descriptor wake_;
  std::atomic<int64_t> calls_ = 0;
  std::atomic<uint64_t> progress_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Link> links_;
  std::vector<bool> gone_;  // By link: whether its end has been accounted for.
  Tally tally_;             // Used by rank 0 only.
  int64_t steps_ = 0;
  std::optional<std::vector<std::string>> result_;
  std::optional<Departure> departure_;  // The one with the fewest calls.
  int64_t next_survey_ = 0;
  std::map<int64_t, std::vector<std::optional<uint64_t>>> surveys_;  // Those under way.
  bool failure_announced_ = false;
  bool stopping_ = false;

  std::mutex tick_mutex_;
  Tick tick_;
  Clock::time_point next_tick_;

  Health::Subscription subscription_;
  std::thread thread_;
};

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_STAR_H_
