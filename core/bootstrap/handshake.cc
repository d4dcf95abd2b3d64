#include "core/bootstrap/handshake.h"

#include <algorithm>
#include <cerrno>

#include "core/bootstrap/crypto.h"

namespace allfold::bootstrap {
namespace {

constexpr std::string_view kGreeting = "allfold";
constexpr size_t kNonceSize = 16;

// With no room left the oldest unfinished handshake is dropped. A rank that it hits dials again.
constexpr size_t kRoomForStrangers = 64;
constexpr std::chrono::seconds kTimeToProve(1);

std::string DiallerProof(const Credentials& credentials, const std::string& nonces) {
  return Hmac(credentials.key, "dialler" + nonces);
}

std::string GateProof(const Credentials& credentials, const std::string& nonces) {
  return Hmac(credentials.key, "gate" + nonces);
}

bool UserIsAllowed(const Link& link, const Credentials& credentials) {
  return !credentials.same_user || link.socket().PeerIsSameUser();
}

}  // namespace

Dial::State Dial::Advance(const Poller& poller) {
  link_.Pump(poller);
  while (state_ == State::kPending) {
    if (const std::optional<Message> message = link_.Next()) {
      state_ = Answer(*message);
    } else if (link_.ended()) {
      state_ = link_.error() == ECONNREFUSED ? State::kRefused : State::kDropped;
    } else {
      break;
    }
  }
  return state_;
}

Dial::State Dial::Answer(const Message& message) {
  if (nonces_.empty()) {
    if (message.kind != Kind::kChallenge || message.Part(0) != kGreeting ||
        message.Part(1).size() != kNonceSize || link_.ended()) {
      return State::kDropped;
    }
    if (!UserIsAllowed(link_, credentials_)) return State::kDenied;
    const std::string nonce = RandomBytes(kNonceSize);
    nonces_ = message.parts[1] + nonce;
    link_.Send({Kind::kResponse, {}, {nonce, DiallerProof(credentials_, nonces_)}});
    return State::kPending;
  }
  if (message.kind != Kind::kProof ||
      !SameSecret(message.Part(0), GateProof(credentials_, nonces_))) {
    return State::kDenied;
  }
  link_.Trust();
  return State::kOpen;
}

void Gate::Watch(Poller& poller) const {
  if (!starved_) poller.Add(listener_.fd());
  for (const Caller& caller : callers_) caller.link.Watch(poller);
}

std::vector<Gate::Arrival> Gate::Advance(const Poller& poller, const Credentials& credentials,
                                         size_t expected) {
  std::vector<Arrival> arrivals;
  for (auto caller = callers_.begin(); caller != callers_.end();) {
    caller->link.Pump(poller);
    caller = Serve(*caller, credentials, arrivals) ? std::next(caller) : callers_.erase(caller);
  }
  if (starved_ || poller.Ready(listener_.fd())) {
    AcceptAll(credentials, expected + kRoomForStrangers, arrivals);
  }
  return arrivals;
}

// Takes a whole queue's worth, so that it finds any notice that was sent before the call.
void Gate::AcceptAll(const Credentials& credentials, size_t room, std::vector<Arrival>& arrivals) {
  starved_ = false;
  for (int i = 0; i <= SOMAXCONN; ++i) {
    int error = 0;
    Socket socket = listener_.Accept(error);
    if (error == EAGAIN) return;
    if (error == EMFILE || error == ENFILE) {
      if (DropOldest(kTimeToProve)) continue;
      starved_ = true;
      if (!callers_.empty() || !arrivals.empty()) return;
      throw DescriptorError("accepting a rank's connection", error);
    }
    Caller caller{Link(std::move(socket)), RandomBytes(kNonceSize), Clock::now()};
    if (!UserIsAllowed(caller.link, credentials)) continue;
    caller.link.Pump();
    if (!Serve(caller, credentials, arrivals)) continue;
    caller.link.Send({Kind::kChallenge, {}, {std::string(kGreeting), caller.nonce}});
    if (callers_.size() >= room) DropOldest({});
    callers_.push_back(std::move(caller));
  }
}

bool Gate::Serve(Caller& caller, const Credentials& credentials, std::vector<Arrival>& arrivals) {
  while (std::optional<Message> message = caller.link.Next()) {
    if (caller.proven) {
      arrivals.push_back({std::move(caller.link), std::move(*message)});
      return false;
    }
    if (message->kind == Kind::kLeftOut && !notice_.empty()) {
      has_notice_ = has_notice_ || SameSecret(message->Part(0), notice_);
    }
    if (message->kind != Kind::kResponse) return false;
    const std::string nonces = caller.nonce + std::string(message->Part(0));
    if (!SameSecret(message->Part(1), DiallerProof(credentials, nonces))) {
      ++denials_;
      caller.link.Send({Kind::kDenied});
      return false;
    }
    caller.link.Send({Kind::kProof, {}, {GateProof(credentials, nonces)}});
    caller.link.Trust();
    caller.proven = true;
  }
  return !caller.link.ended();
}

bool Gate::DropOldest(Clock::duration minimum_age) {
  const auto oldest = std::ranges::find(callers_, false, &Caller::proven);
  if (oldest == callers_.end() || Clock::now() - oldest->since < minimum_age) return false;
  callers_.erase(oldest);
  return true;
}

}  // namespace allfold::bootstrap
