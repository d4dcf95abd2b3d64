#include "core/backends/ucx/waiter.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "core/backends/messages/polling.h"
#include "core/base/stopwatch.h"

namespace allfold::ucx {
namespace {

using Clock = std::chrono::steady_clock;
using messages::kInterruptPeriod;
using std::chrono::nanoseconds;

// Several round trips of a network, since a sleep costs two threads a wake-up.
constexpr auto kSpinTime = std::chrono::microseconds(500);

constexpr auto kSurveyPatience = std::chrono::milliseconds(500);

}  // namespace

Census::Census(bootstrap::Channel& channel) : channel_(channel) {
  channel_.SetProgress([this] {
    const uint64_t waits = (in_message_ ? static_cast<uint64_t>(Wait::kMessage) : 0) |
                           (in_collective_ ? static_cast<uint64_t>(Wait::kCollective) : 0);
    return waits != 0 ? ++answers_ << 2 | waits : 0;
  });
}

std::vector<uint64_t> Census::Take() const {
  std::vector<uint64_t> answers;
  for (const std::optional<uint64_t>& answer : channel_.Survey(kSurveyPatience)) {
    answers.push_back(answer == bootstrap::kDeparted ? 0 : answer.value_or(0));
  }
  return answers;
}

Waiter::Waiter(const BackendContext& context, Links& links, Census& census,
               messages::WaitTimes& waits)
    : context_(context),
      links_(links),
      census_(census),
      waits_(waits),
      rank_(context.channel.rank()),
      size_(context.channel.size()),
      note_failure_(
          context.health,
          [this](const Error& cause) { lost_a_peer_ = cause.code() == ErrorCode::kPeerLost; },
          Health::Order::kBeforeCallers),
      wake_on_failure_(context.health,
                       [&links](const Error& /*cause*/) { links.Wake(Lane::kRounds); }) {
  missing_.reserve(size_);
}

void Waiter::Await(Reader* reader, const void* attempt, Trampoline call) {
  const auto retry = [&] {
    return std::erase_if(missing_, [&](int peer) { return call(attempt, peer); }) != 0;
  };
  Clock::time_point now = Clock::now();
  for (Clock::time_point end = now + kSpinTime; links_.ShouldSpin() && now < end;) {
    links_.Poll(reader);
    const bool moved = retry();
    if (missing_.empty()) return;
    messages::Pause();
    const Clock::time_point from = std::exchange(now, Clock::now());
    Charge(std::min<nanoseconds>(now - from, kSpinTime));
    if (moved) end = now + kSpinTime;
  }
  // After a failure it stays shown, since peers that have yet to hear must not blame this rank.
  census_.Show(Census::Wait::kCollective, true);
  Sleep(retry);
  census_.Show(Census::Wait::kCollective, false);
}

template <typename Retry>
void Waiter::Sleep(const Retry& retry) {
  const Settings& settings = context_.settings;
  Stopwatch stopwatch(kInterruptPeriod);
  messages::Deadline deadline(rank_, settings.timeout);
  nanoseconds next_check = kInterruptPeriod;
  nanoseconds healthy_until{0};
  for (nanoseconds waited{0};;) {
    const uint32_t ticket = links_.Arm(Lane::kRounds);
    const bool failed = context_.health.failed();
    retry();
    if (missing_.empty()) return;
    if (!failed) healthy_until = waited;
    if (failed && (!lost_a_peer_ || waited - healthy_until >= kTimeInFlight))
      context_.health.Check();
    if (waited >= next_check) {
      if (settings.interrupted && settings.interrupted()) Fail(InterruptedError(rank_));
      for (const int peer : missing_) links_.CheckConnection(peer);
      next_check = waited + kInterruptPeriod;
    }
    if (waited >= deadline.due()) Judge(deadline, waited);
    links_.Sleep(Lane::kRounds, ticket, std::min(next_check, deadline.due()) - waited);
    const nanoseconds before = std::exchange(waited, stopwatch.Elapsed());
    Charge(waited - before);
  }
}

void Waiter::Charge(nanoseconds time) {
  for (const int peer : missing_) waits_.Charge(peer, time);
}

void Waiter::Judge(messages::Deadline& deadline, nanoseconds waited) {
  std::ranges::sort(missing_);
  const std::vector<uint64_t> answers = census_.Take();
  const std::optional<Error> error = deadline.Judge(waited, missing_, answers);
  if (!error) return;
  const int peer = missing_.front();
  if (error->rank() != kNoRank || Census::Has(answers[peer], Census::Wait::kMessage)) Fail(*error);
  Fail({ErrorCode::kTimeout,
        "rank " + std::to_string(rank_) + " waited over " +
            std::to_string(context_.settings.timeout / std::chrono::milliseconds(1)) +
            " ms for rank " + std::to_string(peer) +
            ", which is waiting in a collective too, so UCX's traffic may not be getting through" +
            kNetworkRemedy});
}

}  // namespace allfold::ucx
