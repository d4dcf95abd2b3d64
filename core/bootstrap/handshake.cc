#include "core/bootstrap/handshake.h"

#include <sys/resource.h>

#include <algorithm>
#include <cerrno>

#include "core/bootstrap/crypto.h"
#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

constexpr std::string_view kGreeting = "allfold";
constexpr size_t kNonceSize = 16;

// A rank whose unfinished handshake is dropped dials again.
constexpr std::chrono::seconds kTimeToProve(5);
constexpr std::chrono::milliseconds kUsualTimeToProve(250);
constexpr std::chrono::milliseconds kStarvedPause(500);
constexpr rlim_t kRoomForStrangers = 64;

// How many handshakes may be under way, given that the lowest free descriptor was `fd`. Strangers
// get a small share of the process's limit, and none once half of that is in use.
size_t RoomFor(size_t expected, int fd) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const bool plenty = static_cast<rlim_t>(fd) < limit.rlim_cur / 2;
  const size_t spare = plenty ? std::min(kRoomForStrangers, limit.rlim_cur / 16) : 0;
  return std::max<size_t>(expected + spare, 2);
}

bool HasCallers(const Socket& listener) {
  Poller poller;
  poller.Add(listener.fd());
  poller.Wait({});
  return poller.Ready(listener.fd());
}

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

Clock::time_point Gate::next_timer() const {
  const auto oldest = std::ranges::find(callers_, false, &Caller::proven);
  return std::min(oldest == callers_.end() ? kNever : oldest->since + kTimeToProve,
                  starved_ ? starved_since_ + kStarvedPause : kNever);
}

std::vector<Gate::Arrival> Gate::Advance(const Poller& poller, const Credentials& credentials,
                                         size_t expected) {
  std::vector<Arrival> arrivals;
  letters_.clear();
  for (auto next = callers_.begin(); next != callers_.end();) {
    const auto caller = next++;
    caller->link.Pump(poller);
    if (!Serve(*caller, credentials, arrivals)) {
      callers_.erase(caller);
    } else if (!caller->proven && Clock::now() - caller->since >= kTimeToProve) {
      Drop(caller);
    }
  }
  if (starved_ || poller.Ready(listener_.fd())) AcceptAll(credentials, expected, arrivals);
  return arrivals;
}

// Takes a whole queue's worth, and never waits for a stranger, who may have thousands behind it.
void Gate::AcceptAll(const Credentials& credentials, size_t expected,
                     std::vector<Arrival>& arrivals) {
  starved_ = false;
  for (int accepted = 0; accepted <= SOMAXCONN;) {
    int error = 0;
    Socket socket = listener_.Accept(error);
    if (error == EAGAIN) return;
    if (error == EMFILE || error == ENFILE) {
      if (!HasCallers(listener_)) return;
      if (MakeRoom()) continue;
      starved_ = true;
      starved_since_ = Clock::now();
      if (!callers_.empty() || !arrivals.empty()) return;
      throw DescriptorError("accepting a rank's connection", error);
    }
    ++accepted;
    const size_t room = RoomFor(expected, socket.fd());
    Caller caller{Link(std::move(socket)), RandomBytes(kNonceSize), Clock::now()};
    if (!UserIsAllowed(caller.link, credentials)) continue;
    caller.link.Pump();
    if (!Serve(caller, credentials, arrivals)) continue;
    caller.link.Send({Kind::kChallenge, {}, {std::string(kGreeting), caller.nonce}});
    while (callers_.size() >= room && MakeRoom()) {
    }
    callers_.push_back(std::move(caller));
  }
}

bool Gate::Serve(Caller& caller, const Credentials& credentials, std::vector<Arrival>& arrivals) {
  while (std::optional<Message> message = caller.link.Next()) {
    if (caller.proven) {
      arrivals.push_back({std::move(caller.link), std::move(*message)});
      return false;
    }
    if (message->kind == Kind::kLetter) letters_.push_back(*message);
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

// A rank at the end of a long queue must outlast those before it, and a rank in a steady flood must
// have time to answer. So the older half of the callers stay while they are young, and the rest
// give way in turn.
bool Gate::MakeRoom() {
  std::vector<std::list<Caller>::iterator> unproven;
  for (auto caller = callers_.begin(); caller != callers_.end(); ++caller) {
    if (!caller->proven) unproven.push_back(caller);
  }
  if (unproven.empty()) return false;
  const bool stale = Clock::now() - unproven[0]->since >= kUsualTimeToProve;
  Drop(unproven[stale ? 0 : unproven.size() / 2]);
  return true;
}

// After the shutdown the kernel acknowledges nothing, so no letter is lost that seems delivered.
void Gate::Drop(std::list<Caller>::iterator caller) {
  shutdown(caller->link.socket().fd(), SHUT_RDWR);
  caller->link.Pump();
  const std::optional<Message> last = caller->link.Next();
  if (last && last->kind == Kind::kLetter) letters_.push_back(*last);
  callers_.erase(caller);
}

}  // namespace allfold::bootstrap
