#include "core/bootstrap/news.h"

#include <algorithm>
#include <string>

namespace allfold::bootstrap {
namespace {

constexpr int kNeighbours = 6;  // On each side.

// Ranks mostly leave together, so those that have left are not replaced at once.
constexpr std::chrono::milliseconds kWatchDelay(250);

// Returns whether the time has come, and then clears it.
bool Rings(Clock::time_point& timer) {
  if (Clock::now() < timer) return false;
  timer = kNever;
  return true;
}

}  // namespace

// Threads of one process die and stop together, so links between them would only cost descriptors.
// The higher rank dials, and the lower does too if no link has come of that.
void News::WatchNeighbours() {
  if (!mesh_.is_open()) return;
  const std::vector<Contact>& contacts = mesh_.directory().contacts;
  const int own = mesh_.rank();
  if (own == 0) return;
  for (const int step : {-1, 1}) {
    int count = 0;
    for (int rank = own + step; rank > 0 && rank < mesh_.size() && count < kNeighbours;
         rank += step) {
      if (mesh_.gone(rank) || contacts[rank].process == contacts[own].process) continue;
      ++count;
      if (watched_[rank]) continue;
      watched_[rank] = true;
      mesh_.Want(rank, rank > own ? mesh_.TimeToBeDialled(rank) : Clock::duration());
      if (leaver_ != kNoRank) next_watch_ = Clock::now() + kWatchDelay;  // It may have left too.
    }
  }
}

void News::HearFailure(int peer, const Message& failure) {
  everyone_told_ = everyone_told_ || peer <= 0;
  if (peer > 0 && peer < mesh_.rank()) tellers_.insert(peer);
  heard_from_rank_zero_ = heard_from_rank_zero_ || peer == 0;
  health_.Fail(FailureOf(failure));
}

void News::HearLoss(int peer) {
  if (tellers_.erase(peer) != 0 && tellers_.empty()) time_to_write_ = TimeToWrite();
  health_.Fail(LostError(peer));
}

void News::HearGoodbye(int peer, const Message& goodbye) {
  const int64_t rank = goodbye.Number(0);
  const int64_t calls = goodbye.Number(1);
  if (rank < 0 || rank >= mesh_.size() || calls < 0) throw MalformedError(peer);
  if (rank == peer && watched_[peer])
    next_watch_ = std::min(next_watch_, Clock::now() + kWatchDelay);
  // Only the lowest count can fail anyone, so a whole job's leaving is passed on once.
  if (calls >= fewest_calls_) return;
  fewest_calls_ = calls;
  leaver_ = static_cast<int>(rank);
  // CountCall has no fence, so it and Advance may each miss the other's store, for a moment.
  next_count_ = Clock::now() + kSlice;
  AnnounceFailure();  // A rank that left because of a failure is not the cause.
  if (peer > 0) mesh_.Proclaim({Kind::kDeparture, {rank, calls}});
}

Clock::time_point News::next_timer() const {
  return std::min({next_count_, next_watch_, time_to_write_});
}

void News::Advance() {
  Rings(next_count_);
  if (const int64_t calls = fewest_calls_; calls_.load(std::memory_order_relaxed) > calls) {
    health_.Fail(LeftError(leaver_, "collective number " + std::to_string(calls + 1)));
  }
  AnnounceFailure();
  if (Rings(next_watch_) && !failure_) WatchNeighbours();
  if (Rings(time_to_write_) && failure_ && tellers_.empty() &&
      !std::exchange(everyone_told_, true)) {
    WriteToTheRest(*failure_);
  }
}

void News::AnnounceFailure() {
  if (failure_) return;
  try {
    health_.Check();
  } catch (const Error& cause) {
    Announce(cause);
  }
}

void News::Announce(const Error& cause) {
  if (failure_) return;
  mesh_.Proclaim(FailureMessage(cause));
  failure_ = FailureMessage(cause);
  time_to_write_ = TimeToWrite();
}

// A large job takes longer to hear. Lower ranks go first, so that not all of them write.
Clock::time_point News::TimeToWrite() const {
  return Clock::now() + 2 * kSlice + std::chrono::milliseconds(2 * mesh_.size() + mesh_.rank());
}

void News::WriteLastLetters() {
  AnnounceFailure();
  if (failure_) {
    if (!everyone_told_ && tellers_.empty()) WriteToTheRest(*failure_);
  } else if (!mesh_.linked(0) && calls_ < fewest_calls_) {
    WriteToTheRest(Goodbye());
  }
}

void News::WriteToTheRest(const Message& message) {
  for (int rank = 0; rank < mesh_.size(); ++rank) {
    if (rank != mesh_.rank() && !mesh_.linked(rank) && !mesh_.gone(rank)) mesh_.Post(rank, message);
  }
}

}  // namespace allfold::bootstrap
