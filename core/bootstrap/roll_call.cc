#include "core/bootstrap/roll_call.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

// A rank is present while it is heard from: one can be stopped after it has answered.
constexpr std::chrono::milliseconds kHeartbeatPeriod(200);
constexpr std::chrono::seconds kSilence = kGrace;

// How long a rank must have led before it leaves anyone out, so that the others can turn to it.
constexpr std::chrono::seconds kSettling(1);

struct Peer {
  std::optional<Dial> dial;  // Until it is open, and becomes `outgoing`.
  Link outgoing;
  Link incoming;
  std::string address;  // From the roll call on `incoming`.
  Clock::time_point heard;
  Clock::time_point next_dial;
  bool dead = false;
};

class Survivor {
 public:
  Survivor(int rank, Directory directory, const ChannelOptions& options)
      : rank_(rank),
        directory_(std::move(directory)),
        options_(options),
        credentials_(directory_.CredentialsFor("regroup")),
        next_gate_(OpenGateBeside(directory_.gate.endpoint())),
        peers_(directory_.addresses.size()),
        deadline_(DeadlineAfter(options.timeout)) {}

  Membership Run() {
    // Each rank below may lead in turn, and stop.
    const Clock::time_point limit = deadline_ + (rank_ + 1) * (kSilence + kSettling);
    for (;;) {
      CheckWait(options_, rank_);
      now_ = Clock::now();
      Poller poller;
      Watch(poller);
      poller.Wait(kSlice);
      for (int peer = 0; peer < size(); ++peer) {
        if (std::optional<Membership> entered = Serve(peer, poller)) return std::move(*entered);
      }
      Receive(poller);
      Beat();

      if (const std::optional<int> leader = Leader()) {
        if (now_ >= limit) throw TimeoutError(rank_, *leader, options_.timeout);
        leading_since_ = now_;
        continue;
      }
      if (AllAccountedFor() || now_ >= std::max(deadline_, leading_since_ + kSettling)) {
        return Conclude();
      }
      Reach();
    }
  }

 private:
  int size() const { return static_cast<int>(peers_.size()); }

  // Only a link that the higher rank dialled can carry its welcome.
  bool Present(int rank) const {
    const Peer& peer = peers_[rank];
    return !(rank < rank_ ? peer.outgoing : peer.incoming).ended() && now_ - peer.heard < kSilence;
  }

  std::optional<int> Leader() const {
    for (int peer = 0; peer < rank_; ++peer) {
      if (Present(peer)) return peer;
    }
    return std::nullopt;
  }

  bool AllAccountedFor() const {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank_ && !peers_[peer].dead && !Present(peer)) return false;
    }
    return true;
  }

  // Dials the lowest ranks that may be alive, and more of them the longer none answers. This keeps
  // the usual case to two connections a rank. The higher ranks are dialled only to see them die.
  void Reach() {
    int allowance = 1 << std::min<int64_t>((now_ - leading_since_) / (2 * kSlice), 16);
    for (int rank = 0; rank < size(); ++rank) {
      Peer& peer = peers_[rank];
      if (rank == rank_ || peer.dead || Present(rank)) continue;
      if (!peer.dial && peer.outgoing.ended() && now_ >= peer.next_dial) {
        peer.dial.emplace(directory_.addresses[rank], credentials_);
        peer.next_dial = now_ + kSlice;
      }
      if (rank < rank_ && --allowance == 0) return;
    }
  }

  void Watch(Poller& poller) {
    directory_.gate.Watch(poller);
    for (Peer& peer : peers_) {
      if (peer.dial) peer.dial->link().Watch(poller);
      peer.outgoing.Watch(poller);
      peer.incoming.Watch(poller);
    }
  }

  void AdvanceDial(Peer& peer, const Poller& poller) {
    if (!peer.dial) return;
    const Dial::State state = peer.dial->Advance(poller);
    if (state == Dial::State::kPending) return;
    peer.dead = state == Dial::State::kRefused;
    if (state == Dial::State::kOpen) {
      peer.outgoing = std::move(peer.dial->link());
      peer.heard = now_;
      peer.outgoing.Send(
          {Kind::kRollCall, {rank_, NanosecondsUntil(deadline_)}, {next_gate_.endpoint().bytes()}});
    }
    peer.dial.reset();
  }

  std::optional<Membership> Serve(int rank, const Poller& poller) {
    Peer& peer = peers_[rank];
    AdvanceDial(peer, poller);
    peer.incoming.Pump(poller);
    while (peer.incoming.Next()) peer.heard = now_;
    peer.outgoing.Pump(poller);
    while (const std::optional<Message> message = peer.outgoing.Next()) {
      peer.heard = now_;
      if (message->kind != Kind::kWelcome) continue;
      Membership made = Enter(rank_, rank, directory_.addresses[rank], *message,
                              std::move(peer.outgoing), std::move(next_gate_), credentials_);
      if (!std::ranges::is_sorted(made.members) || made.members.back() >= size()) {
        throw MalformedError(rank);
      }
      return made;
    }
    return std::nullopt;
  }

  void Receive(const Poller& poller) {
    for (Gate::Arrival& arrival : directory_.gate.Advance(poller, credentials_, peers_.size())) {
      const Message& call = arrival.greeting;
      if (call.kind != Kind::kRollCall || call.Number(0) < 0 || call.Number(0) >= size()) continue;
      Peer& peer = peers_[call.Number(0)];
      peer.incoming = std::move(arrival.link);
      peer.address = call.Part(0);
      peer.heard = now_;
      deadline_ = std::min(deadline_, DeadlineAfter(std::chrono::nanoseconds(call.Number(1))));
    }
    if (!directory_.gate.has_notice()) return;
    throw Error(ErrorCode::kTimeout,
                RankName(rank_) +
                    " was left out: it was silent until the timeout, and the other survivors went "
                    "on without it",
                rank_);
  }

  void Beat() {
    if (now_ < next_beat_) return;
    next_beat_ = now_ + kHeartbeatPeriod;
    for (int rank = 0; rank < size(); ++rank) {
      (rank < rank_ ? peers_[rank].outgoing : peers_[rank].incoming).Send({Kind::kHeartbeat});
    }
  }

  Membership Conclude() {
    std::vector<Guest> guests;
    std::vector<Link> notices;
    for (int rank = 0; rank < size(); ++rank) {
      Peer& peer = peers_[rank];
      if (rank > rank_ && Present(rank)) {
        guests.push_back({rank, std::move(peer.incoming), peer.address});
      } else if (rank != rank_ && !peer.dead) {
        notices.emplace_back(directory_.addresses[rank])
            .Send({Kind::kLeftOut, {}, {directory_.NoticeFor(rank)}});
      }
    }
    CloseAll(notices);
    Poller poller;
    directory_.gate.Watch(poller);
    poller.Wait({});
    Receive(poller);
    return Welcome(rank_, std::move(guests), std::move(next_gate_), credentials_);
  }

  const int rank_;
  Directory directory_;
  const ChannelOptions& options_;
  const Credentials credentials_;
  Gate next_gate_;
  std::vector<Peer> peers_;
  Clock::time_point deadline_;  // The earliest that this rank has heard of.
  // Read before each wait, so that a rank that was itself stopped listens before it judges.
  Clock::time_point now_ = Clock::now();
  Clock::time_point leading_since_ = now_;
  Clock::time_point next_beat_;
};

}  // namespace

Membership RollCall(int rank, Directory directory, const ChannelOptions& options) {
  return Survivor(rank, std::move(directory), options).Run();
}

}  // namespace allfold::bootstrap
