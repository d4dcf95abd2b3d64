#include "core/bootstrap/roll_call.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "core/base/stopwatch.h"
#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

using Time = std::chrono::nanoseconds;  // On the stopwatch, so this rank's own stops do not count.

constexpr std::chrono::milliseconds kAskingPeriod(200);
constexpr std::chrono::seconds kSilence(2);

// How long a leader must have asked everyone before it leaves anyone out.
constexpr std::chrono::seconds kSettling(1);

Error NoQuorumError(int64_t present, int size) {
  return {ErrorCode::kPeerLost,
          "the survivors have no quorum: only " + std::to_string(present) + " of " +
              std::to_string(size) +
              " ranks answered, and the option quorum asks for more than half; the others are "
              "dead, or may be going on beyond a partition"};
}

struct Peer {
  std::optional<Time> heard;
  std::string address;  // Of its gate in the new channel.
  Time next_ask{};
  int64_t asked = 0;  // Rounds.
  int64_t answered = 0;
  bool suspect = false;  // Some rank has seen it go, or its link close.
  bool left_out = false;
};

class Survivor {
 public:
  Survivor(Mesh& mesh, const ChannelOptions& options)
      : mesh_(mesh),
        rank_(mesh.rank()),
        options_(options),
        gate_(mesh.directory().OpenGate()),
        peers_(mesh.size()),
        deadline_(Capped(options.timeout)) {
    peers_[rank_].address = gate_.endpoint().bytes();
    mesh_.ForgetRefusals();
  }

  Succession Run() {
    // Each rank below may lead in turn, and stop.
    const Time limit = deadline_ + (rank_ + 1) * (kSilence + kSettling + kTimeToDeliver) + kGrace;
    for (Listen({}); !succession_; Listen(Leader() ? SliceFor(options_) : kSlice)) {
      CheckWait(options_, rank_);
      if (const std::optional<int> leader = Leader()) {
        if (now_ >= limit) throw TimeoutError(rank_, *leader, options_.timeout);
        Follow(*leader);
      } else if (Seek()) {
        Lead();
        if (succession_) break;
      }
    }
    std::string list(peers_.size(), '0');
    for (const int rank : succession_->members) list[rank] = '1';
    PassOnNotice(mesh_, {Kind::kLeftOut, {}, {list}});
    return std::move(*succession_);
  }

 private:
  int size() const { return mesh_.size(); }

  bool Present(int rank) const {
    const Peer& peer = peers_[rank];
    return rank == rank_ ||
           (peer.heard && now_ - *peer.heard < kSilence && mesh_.linked(rank) && !peer.left_out);
  }

  bool Out(int rank) const { return peers_[rank].left_out || mesh_.surely_gone(rank); }

  bool Quorate(size_t count) const { return !options_.quorum || 2 * count > peers_.size(); }

  std::optional<int> Leader() const {
    for (int rank = 0; rank < rank_; ++rank) {
      if (Present(rank)) return rank;
    }
    return std::nullopt;
  }

  // A leader that is lost in the middle of sending its list takes with it those who had it. They
  // are healthy, so the rest fail as they do, and do not go on without them.
  void CheckProposal() const {
    if (proposer_ == kNoRank) return;
    for (int rank = 0; rank < std::ssize(proposal_); ++rank) {
      if (proposal_[rank] != '1' || rank == proposer_ || !mesh_.gone(rank)) continue;
      throw Error(
          ErrorCode::kPeerLost,
          RankName(proposer_) + " was lost just as it had gathered the survivors; join afresh",
          proposer_);
    }
  }

  void Ask(int rank) {
    Peer& peer = peers_[rank];
    mesh_.Want(rank);
    if (!mesh_.linked(rank) || (now_ < peer.next_ask && peer.asked == round_)) return;
    peer.next_ask = now_ + kAskingPeriod;
    peer.asked = round_;
    Call(rank, true, round_);
  }

  void Call(int rank, bool asks, int64_t round) {
    mesh_.Send(rank, {Kind::kRollCall,
                      {asks ? 1 : 0, round, (deadline_ - now_).count()},
                      {peers_[rank_].address, suspects_, last_round_ ? list_ : ""}});
  }

  // How many of the lowest ranks to dial: more, the longer none answers. The pace allows for all
  // ranks' calling at once, lest a slow answer make everyone dial everyone.
  int Allowance(Time since) const {
    const Time pace = 2 * kSlice + std::chrono::milliseconds(size());
    return 1 << std::min<int64_t>((now_ - since) / pace, 16);
  }

  // Any lower rank will do to follow, since the lowest dials everyone. Returns true once this rank
  // asks everyone itself.
  bool Seek() {
    int allowance = Allowance(seeking_since_);
    for (int rank = 0; rank < rank_; ++rank) {
      if (!Out(rank) && !mesh_.gone(rank) && (allowance-- > 0 || mesh_.linked(rank))) Ask(rank);
    }
    if (allowance < 0) return false;
    for (int rank = rank_ + 1; rank < size(); ++rank) {
      if (!Out(rank)) Ask(rank);
    }
    return true;
  }

  void Follow(int leader) {
    seeking_since_ = now_;
    leading_since_.reset();
    last_round_.reset();
    Ask(leader);
    // One that is lower still may be unable to dial this rank.
    int allowance = Allowance({});
    for (int rank = 0; rank < leader && allowance > 0; ++rank) {
      if (Out(rank) || mesh_.directory().contacts[rank].direct) continue;
      mesh_.Want(rank);
      --allowance;
    }
  }

  void Lead() {
    CheckProposal();
    leading_since_ = leading_since_.value_or(now_);
    const bool settled = now_ - *leading_since_ >= kSettling;
    const bool overdue = settled && now_ >= deadline_;
    // An early caller may lack the descriptors to lead, and still follow. It must not judge ranks
    // that it could not dial, nor go on without its notices.
    const bool is_short = shortage_ && now_ < short_until_;
    if (is_short && (overdue || last_notice_)) throw Blame(rank_, *shortage_);
    std::vector<int> members;
    std::vector<int> absent;
    for (int rank = 0; rank < size(); ++rank) {
      if (!Out(rank)) (Present(rank) ? members : absent).push_back(rank);
    }
    // Before any notice, so that a minority spoils nothing for the others.
    if (!Quorate(members.size() + (overdue ? 0 : absent.size()))) {
      for (const int rank : members) mesh_.Send(rank, {Kind::kNoQuorum, {std::ssize(members)}});
      throw NoQuorumError(std::ssize(members), size());
    }
    for (const int rank : absent) {
      if (overdue || (settled && !is_short && peers_[rank].suspect && !mesh_.linked(rank)))
        LeaveOut(rank);
    }
    if (!absent.empty() || !NoticesDelivered()) {
      last_round_.reset();
    } else if (Confirmed(members)) {
      // Whoever is gone went before this, and so did any notice that it sent.
      Listen({});
      if (succession_ || !mesh_.has_read_all()) return;
      if (std::ranges::all_of(members, [&](int rank) { return Present(rank); })) Conclude(members);
    }
  }

  void LeaveOut(int rank) {
    peers_[rank].left_out = true;
    last_notice_ = now_;
    mesh_.Send(rank, {Kind::kLeftOut});
    mesh_.Forget(rank);  // So that a silent rank costs one descriptor.
    mesh_.Post(rank, {Kind::kLeftOut});
  }

  // Where a letter may have gone astray, the link must carry the notice.
  bool NoticesDelivered() const {
    if (mesh_.posting()) return false;
    for (int rank = 0; rank < size() && last_notice_ && now_ - *last_notice_ < kTimeToDeliver;
         ++rank) {
      const Contact& contact = mesh_.directory().contacts[rank];
      const bool reached = contact.proven || !contact.address.is_tcp();
      if (peers_[rank].left_out && !reached && !mesh_.delivered(rank)) return false;
    }
    return true;
  }

  // One more round of asking, as a rank that has stopped since it answered would fail them all.
  bool Confirmed(const std::vector<int>& members) {
    std::string list(peers_.size(), '0');
    for (const int rank : members) list[rank] = '1';
    if (std::exchange(list_, list) != list || !last_round_) last_round_ = ++round_;
    bool confirmed = true;
    for (const int rank : members) {
      if (rank == rank_) continue;
      Ask(rank);
      confirmed = confirmed && peers_[rank].answered >= *last_round_;
    }
    return confirmed;
  }

  void Listen(std::chrono::milliseconds patience) {
    Poller poller;
    const Clock::time_point due = mesh_.Watch(poller);
    poller.Wait(Until(std::min(due, Clock::now() + patience)));
    const std::vector<Mesh::Event> events = mesh_.Advance(poller);
    now_ = stopwatch_.Elapsed();
    suspects_.clear();
    for (int rank = 0; rank < size(); ++rank) {
      const bool suspect = mesh_.gone(rank) || mesh_.cut_off(rank);
      peers_[rank].suspect = peers_[rank].suspect || suspect;
      suspects_ += suspect ? '1' : '0';
    }
    for (const Mesh::Event& event : events) {
      const Message& message = event.message;
      if (message.kind == Kind::kLeftOut) {
        PassOnNotice(mesh_, message);
        throw LeftOutError(rank_);
      }
      if (message.kind == Kind::kNoQuorum) throw NoQuorumError(message.Number(0), size());
      if (event.type != Mesh::Event::Type::kMessage || succession_) continue;
      if (message.kind == Kind::kRollCall) Hear(event.rank, message);
      if (message.kind == Kind::kSuccession) Accept(event.rank, message);
    }
    if (mesh_.shortage()) {
      shortage_ = mesh_.shortage();
      short_until_ = now_ + kSettling;
    }
  }

  void Hear(int rank, const Message& call) {
    Peer& peer = peers_[rank];
    // A rank that was stopped catches up with the others. The margin keeps delays from adding up.
    const Time theirs = now_ + Capped(Time(call.Number(2)));
    if (theirs + (peer.heard ? kAskingPeriod : Time()) < deadline_) deadline_ = theirs;
    peer.heard = now_;
    peer.address = call.Part(0);
    const std::string_view suspects = call.Part(1).substr(0, peers_.size());
    for (size_t other = 0; other < suspects.size(); ++other) {
      if (suspects[other] == '1') peers_[other].suspect = true;
    }
    if (rank < rank_ && (rank == proposer_ || !call.Part(2).empty())) {
      proposer_ = rank;
      proposal_ = call.Part(2).substr(0, peers_.size());
    }
    if (call.Number(0) == 1) {
      Call(rank, false, call.Number(1));
    } else {
      peer.answered = call.Number(1);
    }
  }

  void Conclude(const std::vector<int>& members) {
    Message list{Kind::kSuccession, {members.begin(), members.end()}};
    for (const int rank : members) list.parts.push_back(peers_[rank].address);
    Succession& made = Succeed(members, list);
    const Frame frame = MakeFrame(list);
    for (int guest = 1; guest < std::ssize(members); ++guest) {
      (made.links[guest] = mesh_.Take(members[guest])).Send(frame);
    }
  }

  void Accept(int leader, const Message& list) {
    const std::vector<int64_t>& ranks = list.numbers;
    if (ranks.size() != list.parts.size() || list.Number(0) != leader || leader > rank_ ||
        std::ranges::adjacent_find(ranks, std::greater_equal()) != ranks.end() ||
        ranks.back() >= size() || !std::ranges::binary_search(ranks, rank_)) {
      throw MalformedError(leader);
    }
    if (!Quorate(ranks.size())) throw NoQuorumError(std::ssize(ranks), size());
    Succession& made = Succeed({ranks.begin(), ranks.end()}, list);
    (made.links[0] = mesh_.Take(leader)).Send({Kind::kPeer, {made.rank}});
  }

  Succession& Succeed(const std::vector<int>& members, const Message& list) {
    const auto rank = static_cast<int>(std::ranges::find(members, rank_) - members.begin());
    return succession_.emplace(
        Succession{rank,
                   members,
                   {},
                   mesh_.directory().Descend("survivors", members, list.parts),
                   std::move(gate_)});
  }

  Mesh& mesh_;
  const int rank_;
  const ChannelOptions& options_;
  Gate gate_;  // Of the new channel.
  std::vector<Peer> peers_;
  std::string suspects_;  // A '1' for each that this rank has seen for itself.
  Stopwatch stopwatch_{SliceFor(options_)};
  Time now_{};
  Time deadline_;  // The earliest that this rank has heard of.
  Time seeking_since_{};
  std::optional<Time> leading_since_;
  std::optional<Time> last_notice_;
  std::optional<Error> shortage_;
  Time short_until_{};
  int64_t round_ = 1;
  std::optional<int64_t> last_round_;  // The one that all members must answer.
  std::string list_;                   // A '1' for each of those.
  int proposer_ = kNoRank;             // The latest leader to ask this rank in such a round,
  std::string proposal_;               // and its list.
  std::optional<Succession> succession_;
};

}  // namespace

Succession RollCall(Mesh& mesh, const ChannelOptions& options) {
  return Survivor(mesh, options).Run();
}

void PassOnNotice(Mesh& mesh, const Message& notice) {
  const std::string_view list = notice.Part(0).substr(0, mesh.size());
  const Frame frame = MakeFrame(notice);
  for (int rank = 0; rank < std::ssize(list); ++rank) {
    if (list[rank] == '0') mesh.Send(rank, frame);
  }
}

Error LeftOutError(int rank) {
  return {ErrorCode::kTimeout,
          RankName(rank) +
              " was left out: it was stopped, out of reach or busy until the other survivors' "
              "timeout, and they went on without it",
          rank};
}

}  // namespace allfold::bootstrap
