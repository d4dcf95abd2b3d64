// How word of a death, a failure or a departure reaches every running rank, whichever ranks are
// stopped or have left.
//
// Beside its link with rank 0, a rank has one with each of its nearest neighbours in other
// processes, whose closing reveals a death. Up to 8 ranks, that is everyone. A rank passes a
// failure on over all its links. If no lower rank then tells it the same, it takes those to be
// stopped or gone, and writes a letter to each rank that it has no link with. So one rank does
// that, or a few, and not all.
#ifndef ALLFOLD_CORE_BOOTSTRAP_NEWS_H_
#define ALLFOLD_CORE_BOOTSTRAP_NEWS_H_

#include <atomic>
#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "core/base/health.h"
#include "core/bootstrap/mesh.h"

namespace allfold::bootstrap {

// Only CountCall may run beside another method.
class News {
 public:
  News(Mesh& mesh, Health& health) : mesh_(mesh), health_(health), watched_(mesh.size()) {}

  // Returns whether a rank has left that made fewer calls, and Advance is therefore due.
  bool CountCall() {
    const int64_t calls = calls_.load(std::memory_order_relaxed) + 1;
    calls_.store(calls, std::memory_order_relaxed);
    return calls > fewest_calls_.load(std::memory_order_relaxed);
  }

  void WatchNeighbours();

  // `peer` is kNoRank for a letter.
  void HearFailure(int peer, const Message& failure);
  void HearGoodbye(int peer, const Message& goodbye);
  void HearLoss(int peer);

  // Whether rank 0 has passed a failure on, and so has nothing more to say.
  bool heard_from_rank_zero() const { return heard_from_rank_zero_; }

  Clock::time_point next_timer() const;
  void Advance();

  // Passes Health's cause on, if there is one and that has not been done.
  void AnnounceFailure();
  void Announce(const Error& cause);

  // Sends the letters that cannot wait, as this rank is leaving.
  void WriteLastLetters();
  Message Goodbye() const { return {Kind::kGoodbye, {mesh_.rank(), calls_}}; }

 private:
  Clock::time_point TimeToWrite() const;
  void WriteToTheRest(const Message& message);

  Mesh& mesh_;
  Health& health_;
  std::atomic<int64_t> calls_ = 0;
  std::atomic<int64_t> fewest_calls_ = INT64_MAX;  // Of the ranks that have left.
  int leaver_ = kNoRank;                           // The one that made those.
  std::vector<bool> watched_;
  std::optional<Message> failure_;  // Once it is announced.
  bool everyone_told_ = false;
  std::set<int> tellers_;  // Lower ranks that have the failure, and see to that unless they die.
  bool heard_from_rank_zero_ = false;
  Clock::time_point next_count_ = kNever;
  Clock::time_point next_watch_ = kNever;
  Clock::time_point time_to_write_ = kNever;
};

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_NEWS_H_
