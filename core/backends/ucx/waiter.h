// How a collective waits for peers on this route, and whom it blames.
//
// A parcel can reach one peer and not another, so a rank that is missing may only be held up by the
// one at fault. At a timeout the control plane therefore asks each rank what it is waiting in. A
// missing rank that is in no wait, or does not answer, is named at once. For one that is waiting,
// the rule of messages/deadline.h lets the end of the chain speak first.
#ifndef ALLFOLD_CORE_BACKENDS_UCX_WAITER_H_
#define ALLFOLD_CORE_BACKENDS_UCX_WAITER_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

#include "core/backends/backend.h"
#include "core/backends/messages/deadline.h"
#include "core/backends/messages/wait_times.h"
#include "core/backends/ucx/links.h"

namespace allfold::ucx {

// What each rank is waiting in. Thread-safe.
class Census {
 public:
  enum class Wait : uint8_t { kMessage = 1, kCollective = 2 };

  explicit Census(bootstrap::Channel& channel);
  Census(const Census&) = delete;
  Census& operator=(const Census&) = delete;
  ~Census() { channel_.SetProgress(nullptr); }

  void Show(Wait wait, bool waiting) {
    (wait == Wait::kMessage ? in_message_ : in_collective_) = waiting;
  }

  // For each rank a number that is new in every answer, and has the bit of each Wait that the rank
  // is in. It is 0 if there is none, or no answer.
  std::vector<uint64_t> Take() const;
  static bool Has(uint64_t answer, Wait wait) {
    return (answer & static_cast<uint64_t>(wait)) != 0;
  }

 private:
  bootstrap::Channel& channel_;
  std::atomic<bool> in_message_ = false;
  std::atomic<bool> in_collective_ = false;
  std::atomic<uint64_t> answers_ = 0;
};

class Waiter {
 public:
  Waiter(const BackendContext& context, Links& links, Census& census, messages::WaitTimes& waits);

  // Calls `attempt` for each peer until it has returned true for that peer. Fails Health and throws
  // if that does not come about. `reader` is for Links::Poll.
  template <typename Attempt>
  void ForEachPeer(const Attempt& attempt, Reader* reader = nullptr) {
    missing_.clear();
    // Each rank begins with another peer, so that no link has all the traffic at once.
    for (int step = 1; step < size_; ++step) {
      const int peer = rank_ + step < size_ ? rank_ + step : rank_ + step - size_;
      if (!attempt(peer)) missing_.push_back(peer);
    }
    if (missing_.empty()) return;
    Await(reader, &attempt, [](const void* erased, int peer) {
      return (*static_cast<const Attempt*>(erased))(peer);
    });
  }

  // During that, whether every other peer's attempt has succeeded.
  bool LacksOnly(int peer) const { return missing_.size() == 1 && missing_[0] == peer; }

  [[noreturn]] void Fail(const Error& error) const { throw Error(context_.health.Fail(error)); }

 private:
  using Trampoline = bool (*)(const void* attempt, int peer);

  void Await(Reader* reader, const void* attempt, Trampoline call);
  template <typename Retry>
  void Sleep(const Retry& retry);
  void Charge(std::chrono::nanoseconds time);
  void Judge(messages::Deadline& deadline, std::chrono::nanoseconds waited);

  BackendContext context_;
  Links& links_;
  Census& census_;
  messages::WaitTimes& waits_;
  int rank_;
  int size_;
  std::vector<int> missing_;
  std::atomic<bool> lost_a_peer_ = false;  // Whether that is the failure.
  Health::Subscription note_failure_;
  Health::Subscription wake_on_failure_;
};

}  // namespace allfold::ucx

#endif  // ALLFOLD_CORE_BACKENDS_UCX_WAITER_H_
