#include "core/bootstrap/rendezvous.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "core/base/parse.h"
#include "core/base/stopwatch.h"
#include "core/bootstrap/resolver.h"
#include "core/bootstrap/roster.h"
#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

using std::chrono::milliseconds;
using std::chrono::nanoseconds;

// After a mismatch the host waits this long for the other ranks, so that they hear of it too,
// and to see who is the odd one out.
constexpr std::chrono::seconds kMismatchHold(1);
constexpr std::chrono::seconds kOccupantPatience(1);
constexpr milliseconds kShortestStop(500);  // Less may be a busy machine.
constexpr size_t kMaxNamedRanks = 8;

// The kernel repeats an unanswered call ever more rarely, and would miss a machine that comes up.
constexpr std::chrono::seconds kTimeToConnect(4);

// The longest that a visitor sleeps; see SliceFor.
constexpr milliseconds kLongestSleep = 8 * kSlice;

// The host's side: who has come, and what is wrong with them.
class Reception {
 public:
  Reception(const Meeting& meeting, const ChannelOptions& options)
      : meeting_(meeting), options_(options), deadline_(Capped(options.timeout) - meeting.waited) {}

  std::vector<Guest> Collect(Gate& gate) {
    while (roster_.awaited() > 0) {
      CheckWait(options_, meeting_.rank);
      const bool expired = stopwatch_.Elapsed() >= deadline_;
      Poller poller;
      gate.Watch(poller);
      for (const auto& [rank, guest] : guests_) guest.link.Watch(poller);
      poller.Wait(expired ? milliseconds(0) : kSlice);
      for (auto& [rank, guest] : guests_) {
        guest.link.Pump(poller);
        if (const std::optional<Message> last = guest.link.Next()) throw FailureOf(*last);
        if (guest.link.ended()) throw LostError(rank);
      }
      for (Gate::Arrival& arrival : gate.Advance(poller, meeting_.credentials, roster_.awaited())) {
        Admit(arrival);
      }
      if (expired) break;
    }
    if (const std::optional<Error> fault = roster_.Fault()) throw Error(*fault);
    if (guests_.size() + 1 < meeting_.members.size()) throw MissingError(gate);
    std::vector<Guest> guests;
    guests.reserve(guests_.size());
    for (auto& [rank, guest] : guests_) guests.push_back(std::move(guest));
    return guests;
  }

  // Tells all who have come, and returns the first cause.
  Error Dismiss(const Error& error) {
    Error cause = roster_.Fault().value_or(error);
    for (auto& [rank, guest] : guests_) rejected_.push_back(std::move(guest.link));
    for (Link& link : rejected_) link.Send(FailureMessage(cause));
    CloseAll(rejected_);
    return cause;
  }

 private:
  void Admit(Gate::Arrival& arrival) {
    const Message& hello = arrival.greeting;
    if (hello.kind != Kind::kHello) return;
    if (!roster_.Add(hello)) {
      deadline_ = std::min(deadline_, stopwatch_.Elapsed() + kMismatchHold);
      rejected_.push_back(std::move(arrival.link));
      return;
    }
    const auto rank = static_cast<int>(hello.Number(1));
    guests_[rank] = {rank, std::move(arrival.link)};
    const nanoseconds theirs = stopwatch_.Elapsed() + Capped(nanoseconds(hello.Number(3)));
    if (theirs < deadline_) {
      deadline_ = theirs;
      least_patient_ = rank;
      least_timeout_ = nanoseconds(hello.Number(4));
    }
  }

  Error MissingError(const Gate& gate) {
    std::vector<int> missing;
    for (const int rank : meeting_.members) {
      if (rank != meeting_.rank && !guests_.contains(rank)) missing.push_back(rank);
    }
    std::string note = "joining at " + gate.endpoint().ToString();
    for (size_t i = 1; i < std::min(missing.size(), kMaxNamedRanks); ++i) {
      note += (i == 1 ? "; also missing: " : ", ") + RankName(missing[i]);
    }
    if (missing.size() > kMaxNamedRanks) {
      note += " and " + std::to_string(missing.size() - kMaxNamedRanks) + " more";
    }
    if (gate.denials() > 0) {
      note += "; connections with a wrong token or ID: " + std::to_string(gate.denials());
    }
    const Error late = TimeoutError(least_patient_, missing[0], least_timeout_);
    if (Clock::now() - opened_ - stopwatch_.Elapsed() < kShortestStop) {
      return Annotated(late, note + meeting_.advice);
    }
    return Annotated(
        {late.code(), late.what()},
        note + "; rank 0 was stopped for a while, so others may have come and given up");
  }

  const Meeting& meeting_;
  const ChannelOptions& options_;
  const Clock::time_point opened_ = Clock::now();
  Stopwatch stopwatch_{kSlice};
  // The earliest of all ranks' deadlines, whose it is, and that rank's timeout.
  nanoseconds deadline_;
  int least_patient_ = meeting_.rank;
  nanoseconds least_timeout_ = options_.timeout;
  std::map<int, Guest> guests_;
  std::vector<Link> rejected_;
  Roster roster_{static_cast<int>(meeting_.members.size())};
};

// A visitor's side.
class Visitor {
 public:
  Visitor(const Meeting& meeting, const ChannelOptions& options)
      : meeting_(meeting), options_(options), deadline_(Capped(options.timeout)) {
    if (meeting.address) resolver_.emplace(*meeting.address);
  }

  // Dials all endpoints at once, as some may never answer. False if none let it in by `limit`.
  bool Connect(nanoseconds limit) {
    std::map<std::string, Attempt> attempts;  // By endpoint.
    // The pauses grow with the ranks, so that all together dial at a rate that a host can bear.
    const auto crowd = std::ssize(meeting_.members);
    milliseconds pause(1 + crowd / 16);
    nanoseconds next_round{};
    do {
      CheckWait(options_, meeting_.rank);
      if (resolver_) Resolve();
      if (const nanoseconds now = stopwatch_.Elapsed(); now >= next_round && !endpoints().empty()) {
        pause = std::min(2 * pause, kSlice + milliseconds(crowd));
        next_round = now + pause;
        Redial(attempts, now);
      }
      Poller poller;
      for (auto& [key, attempt] : attempts) attempt.dial.link().Watch(poller);
      poller.Wait(std::clamp(std::chrono::ceil<milliseconds>(next_round - stopwatch_.Elapsed()),
                             milliseconds(0), SliceFor(options_)));
      for (auto entry = attempts.begin(); entry != attempts.end();) {
        const Dial::State state = Advance(entry->second, poller);
        if (state == Dial::State::kOpen) return true;
        entry = state == Dial::State::kPending ? std::next(entry) : attempts.erase(entry);
      }
    } while (!denied_ && !Expired(limit));
    return false;
  }

  Membership Greet() {
    try {
      link_.Send({Kind::kHello,
                  {kProtocolVersion, meeting_.rank, std::ssize(meeting_.members),
                   (deadline_ - stopwatch_.Elapsed()).count(), options_.timeout.count()}});
      const Message answer = Await();
      if (answer.kind == Kind::kFailure) throw FailureOf(answer);
      return Enter(meeting_.rank, static_cast<int>(meeting_.members.size()), answer, link_,
                   meeting_.credentials);
    } catch (const Error& error) {
      link_.Send(FailureMessage(error));
      CloseAll({&link_, 1});
      throw;
    }
  }

  Error NoEntryError() const {
    if (resolver_ && endpoints().empty()) return resolver_->Failure();
    if (!denied_) return SilentHostError(endpoints()[0]);
    return {ErrorCode::kAuthentication,
            RankName(meeting_.rank) + " was turned away at " + dialled_.ToString() +
                ": its token or unique ID is not rank 0's, or another job is using that address",
            meeting_.rank};
  }

  nanoseconds deadline() const { return deadline_; }

 private:
  struct Attempt {
    Endpoint endpoint;
    Dial dial;
    nanoseconds since;
  };

  int host() const { return meeting_.members[0]; }

  const std::vector<Endpoint>& endpoints() const {
    return resolver_ ? resolver_->endpoints() : meeting_.endpoints;
  }

  bool Expired(nanoseconds limit) {
    const nanoseconds elapsed = stopwatch_.Elapsed();
    return resolver_ ? resolver_->Expired(elapsed, limit) : elapsed >= limit;
  }

  void Resolve() {
    // With nothing to dial, there is nothing else to wait for.
    resolver_->Advance(endpoints().empty() ? kSlice : milliseconds(0));
    if (!endpoints().empty() || !meeting_.warn || stopwatch_.Elapsed() < kGrace) return;
    if (!std::exchange(warned_, true)) meeting_.warn(meeting_.rank, resolver_->Failure().what());
  }

  void Redial(std::map<std::string, Attempt>& attempts, nanoseconds now) const {
    for (auto entry = attempts.begin(); entry != attempts.end();) {
      Attempt& attempt = entry->second;
      const bool unanswered =
          now - attempt.since >= kTimeToConnect && attempt.dial.link().socket().peer().size() == 0;
      entry = unanswered ? attempts.erase(entry) : std::next(entry);
    }
    for (const Endpoint& endpoint : endpoints()) {
      if (attempts.contains(endpoint.bytes())) continue;
      attempts.emplace(endpoint.bytes(), Attempt{endpoint, {endpoint, meeting_.credentials}, now});
    }
  }

  Dial::State Advance(Attempt& attempt, const Poller& poller) {
    const Dial::State state = attempt.dial.Advance(poller);
    if (state == Dial::State::kOpen) link_ = std::move(attempt.dial.link());
    const bool denied = state == Dial::State::kDenied;
    if (denied || state == Dial::State::kOpen) dialled_ = attempt.endpoint;
    denied_ = denied_ || denied;
    return state;
  }

  Message Await() {
    const nanoseconds limit = std::max(deadline_, stopwatch_.Elapsed()) + kGrace;
    for (bool expired = false;;) {
      if (std::optional<Message> message = link_.Next()) return std::move(*message);
      if (link_.ended()) throw LostError(host());
      if (expired) throw SilentHostError(dialled_);
      CheckWait(options_, meeting_.rank);
      expired = stopwatch_.Elapsed() >= limit;
      Poller poller;
      link_.Watch(poller);
      poller.Wait(SliceFor(options_));
      link_.Pump(poller);
    }
  }

  Error SilentHostError(const Endpoint& endpoint) const {
    return Annotated(
        TimeoutError(meeting_.rank, host(), options_.timeout),
        "joining at " + endpoint.ToString() +
            (meeting_.address ? AdviceOn(*meeting_.address, endpoint) : meeting_.advice));
  }

  const Meeting& meeting_;
  const ChannelOptions& options_;
  Stopwatch stopwatch_{kLongestSleep};
  const nanoseconds deadline_;
  std::optional<Resolver> resolver_;
  bool warned_ = false;
  Link link_;
  Endpoint dialled_;
  bool denied_ = false;
};

}  // namespace

std::string AdviceOn(const HostPort& address, const Endpoint& endpoint) {
  const std::string host = PlainText(address.host);
  if (endpoint.is_loopback()) {
    return "; " + host + " is a loopback address, out of other machines' reach";
  }
  return host == endpoint.host() ? "" : "; that is what " + host + " resolves to";
}

Membership Host(const Meeting& meeting, Gate& gate, const ChannelOptions& options) {
  Reception reception(meeting, options);
  try {
    const Endpoint listener = gate.endpoint();
    std::vector<Guest> guests = reception.Collect(gate);
    gate = {};
    return Welcome(std::move(guests), listener, meeting.credentials);
  } catch (const Error& error) {
    gate = {};
    throw reception.Dismiss(error);
  }
}

Membership Visit(const Meeting& meeting, const ChannelOptions& options) {
  Visitor visitor(meeting, options);
  if (!visitor.Connect(visitor.deadline())) throw visitor.NoEntryError();
  return visitor.Greet();
}

void ReportAddressInUse(const Meeting& meeting, const Endpoint& endpoint,
                        const ChannelOptions& options) {
  Meeting there = meeting;
  there.endpoints = {endpoint};
  there.address.reset();
  Visitor visitor(there, options);
  if (visitor.Connect(std::min<nanoseconds>(visitor.deadline(), kOccupantPatience)))
    visitor.Greet();
  throw Error(
      ErrorCode::kNetwork,
      "rank 0 cannot listen on " + endpoint.ToString() +
          ": the address is already in use; choose another port (under a launcher, with the option "
          "join_port), or stop what holds it",
      0);
}

}  // namespace allfold::bootstrap
