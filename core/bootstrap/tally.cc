#include "core/bootstrap/tally.h"

#include <algorithm>
#include <utility>

#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

std::string Quoted(const std::string& topic) { return '"' + topic + '"'; }

}  // namespace

std::optional<Tally::Step> Tally::Add(int rank, const std::string& topic, std::string bytes,
                                      bool waits) {
  const int64_t number = next_step_[rank]++;
  if (number - first_open_ == std::ssize(open_)) {
    open_.push_back({topic, rank, std::vector<std::string>(next_step_.size())});
  }
  Step& step = open_[number - first_open_];
  if (step.topic != topic) {
    throw Error(ErrorCode::kMismatch,
                RankName(rank) + " is at " + Quoted(topic) + " while " + RankName(step.opener) +
                    " is at " + Quoted(step.topic) +
                    "; every rank must make the same calls in the same order",
                std::max(rank, step.opener));
  }
  step.parts[rank] = std::move(bytes);
  if (waits) {
    step.waiters.push_back(rank);
    last_awaited_ = std::max(last_awaited_, number);
  }
  CheckReachable();
  if (++step.arrivals < next_step_.size()) return std::nullopt;
  // Every rank has also been through the earlier steps, so this one is the first.
  Step complete = std::move(step);
  open_.pop_front();
  ++first_open_;
  return complete;
}

void Tally::Leave(int rank) {
  if (leaver_ == kNoRank || next_step_[rank] < next_step_[leaver_]) leaver_ = rank;
  CheckReachable();
}

void Tally::CheckReachable() const {
  if (leaver_ == kNoRank || last_awaited_ < next_step_[leaver_]) return;
  throw LeftError(leaver_, Quoted(open_[next_step_[leaver_] - first_open_].topic));
}

void Tally::Expire(int64_t step, int waiter, int64_t timeout_nanoseconds) const {
  if (step < first_open_ || step - first_open_ >= std::ssize(open_)) return;
  const auto missing = static_cast<int>(std::ranges::min_element(next_step_) - next_step_.begin());
  throw Annotated(TimeoutError(waiter, missing, std::chrono::nanoseconds(timeout_nanoseconds)),
                  "at " + Quoted(open_[step - first_open_].topic));
}

}  // namespace allfold::bootstrap
