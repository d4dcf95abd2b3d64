// Rank 0's record of the steps that some ranks have entered and others have not.
#ifndef ALLFOLD_CORE_BOOTSTRAP_TALLY_H_
#define ALLFOLD_CORE_BOOTSTRAP_TALLY_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "core/base/error.h"

namespace allfold::bootstrap {

// A rank's n-th contribution belongs to step n. One that does not wait can be many steps ahead.
class Tally {
 public:
  struct Step {
    std::string topic;  // Of the first rank to enter.
    std::vector<std::optional<std::string>> topics;
    std::vector<std::string> parts;
    std::vector<int> waiters{};
    size_t arrivals = 0;
  };

  explicit Tally(int size) : next_step_(size) {}

  // These two throw when a rank waits for one that has left, or when the topics differ and it is
  // clear who is at fault. Add returns the step that it completes, if any.
  std::optional<Step> Add(int rank, const std::string& topic, std::string bytes, bool waits);
  void Leave(int rank);

  // Whether topics differ, and it takes more ranks to tell who is at fault.
  bool disputed() const { return disputed_.has_value(); }
  // Throws the mismatch, if there is one, without waiting for them.
  void Settle() const;

  // Throws the timeout that names who is missing from `step`, unless nobody is any more.
  void Expire(int64_t step, int waiter, int64_t timeout_nanoseconds) const;

 private:
  void CheckReachable() const;

  std::vector<int64_t> next_step_;
  std::deque<Step> open_;
  int64_t first_open_ = 0;
  int64_t last_awaited_ = -1;
  std::optional<int64_t> disputed_;  // The first such step.
  int leaver_ = kNoRank;             // Of the ranks that left, the one that made the fewest steps.
};

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_TALLY_H_
