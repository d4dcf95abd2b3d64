#include "core/bootstrap/tally.h"

#include <algorithm>
#include <utility>

#include "core/base/parse.h"
#include "core/bootstrap/majority.h"
#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

constexpr size_t kMaxTopicText = 256;

std::string Quoted(const std::string& topic) { return '"' + PlainText(topic, kMaxTopicText) + '"'; }

std::optional<Error> MismatchIn(const Tally::Step& step) {
  const std::optional<Dissent> dissent = FindDissent(step.topics);
  if (!dissent) return std::nullopt;
  const auto where = [&](int rank) {
    return RankName(rank) + " is at " + Quoted(step.topics[rank].value_or(""));
  };
  return Error(ErrorCode::kMismatch,
               where(dissent->odd) + " while " + where(dissent->usual) +
                   "; every rank must make the same calls in the same order",
               dissent->at_fault);
}

}  // namespace

std::optional<Tally::Step> Tally::Add(int rank, const std::string& topic, std::string bytes,
                                      bool waits) {
  const int64_t number = next_step_[rank]++;
  if (number - first_open_ == std::ssize(open_)) {
    open_.push_back({topic, std::vector<std::optional<std::string>>(next_step_.size()),
                     std::vector<std::string>(next_step_.size())});
  }
  Step& step = open_[number - first_open_];
  step.topics[rank] = topic;
  const bool all_came = ++step.arrivals == next_step_.size();
  if (step.topic != topic) disputed_ = std::min(disputed_.value_or(number), number);
  if (disputed_ == number) {
    const std::optional<Error> mismatch = MismatchIn(step);
    if (mismatch && (all_came || mismatch->rank() != kNoRank)) throw Error(*mismatch);
  }
  step.parts[rank] = std::move(bytes);
  if (waits) {
    step.waiters.push_back(rank);
    last_awaited_ = std::max(last_awaited_, number);
  }
  CheckReachable();
  if (!all_came) return std::nullopt;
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

void Tally::Settle() const {
  if (!disputed_) return;
  if (const std::optional<Error> mismatch = MismatchIn(open_[*disputed_ - first_open_])) {
    throw Error(*mismatch);
  }
}

void Tally::CheckReachable() const {
  if (leaver_ == kNoRank || last_awaited_ < next_step_[leaver_]) return;
  Settle();
  throw LeftError(leaver_, Quoted(open_[next_step_[leaver_] - first_open_].topic));
}

void Tally::Expire(int64_t step, int waiter, int64_t timeout_nanoseconds) const {
  if (step < first_open_ || step - first_open_ >= std::ssize(open_)) return;
  Settle();
  const auto missing = static_cast<int>(std::ranges::min_element(next_step_) - next_step_.begin());
  const Step& late = open_[step - first_open_];
  std::string note = "at " + Quoted(late.topic);
  if (const size_t absent = next_step_.size() - late.arrivals; absent > 1) {
    note += "; " + std::to_string(absent) + " ranks are missing";
  }
  throw Annotated(TimeoutError(waiter, missing, std::chrono::nanoseconds(timeout_nanoseconds)),
                  note);
}

}  // namespace allfold::bootstrap
