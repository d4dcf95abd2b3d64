#include "core/bootstrap/rendezvous.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

using std::chrono::milliseconds;

// After a mismatch the host waits this long for the other ranks, so that they hear of it too.
constexpr std::chrono::seconds kMismatchHold(1);
constexpr std::chrono::seconds kOccupantPatience(1);
constexpr size_t kMaxNamedRanks = 8;

// The host's side: who has come, and what is wrong with them.
class Reception {
 public:
  Reception(const Meeting& meeting, const ChannelOptions& options)
      : meeting_(meeting), options_(options), deadline_(DeadlineAfter(options.timeout)) {}

  std::vector<Guest> Collect(Gate& gate) {
    while (guests_.size() + rejected_.size() + 1 < meeting_.members.size()) {
      CheckWait(options_, meeting_.rank);
      const bool expired = Clock::now() >= deadline_;
      Poller poller;
      gate.Watch(poller);
      for (const auto& [rank, guest] : guests_) guest.link.Watch(poller);
      poller.Wait(expired ? milliseconds(0) : kSlice);
      for (auto& [rank, guest] : guests_) {
        guest.link.Pump(poller);
        if (const std::optional<Message> last = guest.link.Next()) throw FailureOf(*last);
        if (guest.link.ended()) throw LostError(rank);
      }
      for (Gate::Arrival& arrival :
           gate.Advance(poller, meeting_.credentials, meeting_.members.size())) {
        Admit(arrival);
      }
      if (expired) break;
    }
    if (mismatch_) throw Error(*mismatch_);
    if (guests_.size() + 1 < meeting_.members.size()) throw MissingError(gate);
    std::vector<Guest> guests;
    guests.reserve(guests_.size());
    for (auto& [rank, guest] : guests_) guests.push_back(std::move(guest));
    return guests;
  }

  // Tells all who have come, and returns the first cause.
  Error Dismiss(const Error& error) {
    Error cause = mismatch_.value_or(error);
    for (auto& [rank, guest] : guests_) rejected_.push_back(std::move(guest.link));
    for (Link& link : rejected_) link.Send(FailureMessage(cause));
    CloseAll(rejected_);
    return cause;
  }

 private:
  void Admit(Gate::Arrival& arrival) {
    const Message& hello = arrival.greeting;
    if (hello.kind != Kind::kHello) return;
    if (std::optional<Error> fault = FaultIn(hello)) {
      if (!mismatch_) mismatch_ = std::move(fault);
      deadline_ = std::min(deadline_, Clock::now() + kMismatchHold);
      rejected_.push_back(std::move(arrival.link));
      return;
    }
    const auto rank = static_cast<int>(hello.Number(1));
    guests_[rank] = {rank, std::move(arrival.link), std::string(hello.Part(0))};
    const Clock::time_point theirs = DeadlineAfter(std::chrono::nanoseconds(hello.Number(3)));
    if (theirs < deadline_) {
      deadline_ = theirs;
      least_patient_ = rank;
      least_timeout_ = std::chrono::nanoseconds(hello.Number(4));
    }
  }

  std::optional<Error> FaultIn(const Message& hello) const {
    const int rank = static_cast<int>(std::clamp<int64_t>(hello.Number(1), kNoRank, kMaxWorldSize));
    const auto differs = [&](const std::string& what, int64_t theirs, int64_t ours) {
      return Error(ErrorCode::kMismatch,
                   RankName(rank) + " has " + what + " " + std::to_string(theirs) + " but " +
                       RankName(meeting_.rank) + " has " + std::to_string(ours) +
                       "; every rank must have the same",
                   rank);
    };
    const auto size = std::ssize(meeting_.members);
    if (hello.Number(0) != kProtocolVersion) {
      return differs("allfold protocol version", hello.Number(0), kProtocolVersion);
    }
    if (hello.Number(2) != size) return differs("world size", hello.Number(2), size);
    if (!std::ranges::binary_search(meeting_.members, rank)) return MalformedError(rank);
    if (rank != meeting_.rank && !guests_.contains(rank)) return std::nullopt;
    return Error(
        ErrorCode::kMismatch,
        "duplicate rank: " + RankName(rank) +
            " joined twice; give each rank its own number, and each job its own ID or port",
        rank);
  }

  Error MissingError(const Gate& gate) const {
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
    if (gate.denials() > 0 && !meeting_.is_split) {
      note += "; connections with a wrong token or ID: " + std::to_string(gate.denials());
    }
    return Annotated(TimeoutError(least_patient_, missing[0], least_timeout_),
                     note + meeting_.advice);
  }

  const Meeting& meeting_;
  const ChannelOptions& options_;
  // The earliest of all ranks' deadlines, whose it is, and that rank's timeout.
  Clock::time_point deadline_;
  int least_patient_ = meeting_.rank;
  std::chrono::nanoseconds least_timeout_ = options_.timeout;
  std::map<int, Guest> guests_;
  std::vector<Link> rejected_;
  std::optional<Error> mismatch_;
};

// A visitor's side.
class Visitor {
 public:
  Visitor(const Meeting& meeting, const ChannelOptions& options)
      : meeting_(meeting), options_(options), deadline_(DeadlineAfter(options.timeout)) {}

  // Dials all endpoints at once, as some may never answer. False if none let it in by `limit`.
  bool Connect(const std::vector<Endpoint>& endpoints, Clock::time_point limit) {
    std::vector<std::optional<Dial>> dials(endpoints.size());
    // The pauses grow with the ranks, so that all together dial at a rate that a host can bear.
    const auto crowd = std::ssize(meeting_.members);
    milliseconds pause(1 + crowd / 16);
    Clock::time_point next_attempt;
    do {
      CheckWait(options_, meeting_.rank);
      if (Clock::now() >= next_attempt) {
        pause = std::min(2 * pause, kSlice + milliseconds(crowd));
        next_attempt = Clock::now() + pause;
        for (size_t i = 0; i < dials.size(); ++i) {
          if (!dials[i]) dials[i].emplace(endpoints[i], meeting_.credentials);
        }
      }
      Poller poller;
      for (std::optional<Dial>& dial : dials) {
        if (dial) dial->link().Watch(poller);
      }
      poller.Wait(std::clamp(std::chrono::ceil<milliseconds>(next_attempt - Clock::now()),
                             milliseconds(0), SliceFor(options_)));
      for (size_t i = 0; i < dials.size(); ++i) {
        if (Advance(dials[i], endpoints[i], poller)) return true;
      }
    } while (Clock::now() < limit && !denied_);
    return false;
  }

  Membership Greet() {
    try {
      Gate gate = OpenGateBeside(link_.ended() ? dialled_ : link_.socket().local());
      link_.Send({Kind::kHello,
                  {kProtocolVersion, meeting_.rank, std::ssize(meeting_.members),
                   NanosecondsUntil(deadline_), options_.timeout.count()},
                  {gate.endpoint().bytes()}});
      const Message answer = Await();
      if (answer.kind == Kind::kFailure) throw FailureOf(answer);
      if (!std::ranges::equal(answer.numbers, meeting_.members)) throw MalformedError(host());
      return Enter(meeting_.rank, host(), dialled_, answer, std::move(link_), std::move(gate),
                   meeting_.credentials);
    } catch (const Error& error) {
      link_.Send(FailureMessage(error));
      CloseAll({&link_, 1});
      throw;
    }
  }

  Error NoEntryError() const {
    if (!denied_) return SilentHostError(meeting_.endpoints[0]);
    return {ErrorCode::kAuthentication,
            RankName(meeting_.rank) + " was turned away at " + dialled_.ToString() +
                ": its token or unique ID is not rank 0's, or another job is using that address",
            meeting_.rank};
  }

  Clock::time_point deadline() const { return deadline_; }

 private:
  int host() const { return meeting_.members[0]; }

  bool Advance(std::optional<Dial>& dial, const Endpoint& endpoint, const Poller& poller) {
    const Dial::State state = dial ? dial->Advance(poller) : Dial::State::kPending;
    if (!dial || state == Dial::State::kPending) return false;
    if (state == Dial::State::kOpen) link_ = std::move(dial->link());
    dial.reset();
    const bool denied = state == Dial::State::kDenied && !meeting_.is_split;
    if (denied || state == Dial::State::kOpen) dialled_ = endpoint;
    denied_ = denied_ || denied;
    return state == Dial::State::kOpen;
  }

  Message Await() {
    const Clock::time_point limit = std::max(deadline_, Clock::now()) + kGrace;
    for (bool expired = false;;) {
      if (std::optional<Message> message = link_.Next()) return std::move(*message);
      if (link_.ended()) throw LostError(host());
      if (expired) throw SilentHostError(dialled_);
      CheckWait(options_, meeting_.rank);
      expired = Clock::now() >= limit;
      Poller poller;
      link_.Watch(poller);
      poller.Wait(SliceFor(options_));
      link_.Pump(poller);
    }
  }

  Error SilentHostError(const Endpoint& endpoint) const {
    return Annotated(TimeoutError(meeting_.rank, host(), options_.timeout),
                     "joining at " + endpoint.ToString() + meeting_.advice);
  }

  const Meeting& meeting_;
  const ChannelOptions& options_;
  const Clock::time_point deadline_;
  Link link_;
  Endpoint dialled_;
  bool denied_ = false;
};

}  // namespace

Membership Host(const Meeting& meeting, Gate& gate, const ChannelOptions& options) {
  Reception reception(meeting, options);
  try {
    Gate own = OpenGateBeside(gate.endpoint());
    std::vector<Guest> guests = reception.Collect(gate);
    if (!meeting.is_split) gate = {};
    return Welcome(meeting.rank, std::move(guests), std::move(own), meeting.credentials);
  } catch (const Error& error) {
    if (!meeting.is_split) gate = {};
    throw reception.Dismiss(error);
  }
}

Membership Visit(const Meeting& meeting, const ChannelOptions& options) {
  Visitor visitor(meeting, options);
  if (!visitor.Connect(meeting.endpoints, visitor.deadline())) throw visitor.NoEntryError();
  return visitor.Greet();
}

void ReportAddressInUse(const Meeting& meeting, const Endpoint& endpoint,
                        const ChannelOptions& options) {
  Visitor visitor(meeting, options);
  const Clock::time_point limit = std::min(visitor.deadline(), Clock::now() + kOccupantPatience);
  if (visitor.Connect({endpoint}, limit)) visitor.Greet();
  throw Error(ErrorCode::kNetwork,
              "rank 0 cannot listen on " + endpoint.ToString() +
                  ": the address is already in use; choose another port, or stop what holds it",
              0);
}

}  // namespace allfold::bootstrap
