#include "core/bootstrap/star_channel.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/base/stopwatch.h"
#include "core/bootstrap/roll_call.h"
#include "core/bootstrap/star.h"
#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

class StarChannel final : public Channel {
 public:
  StarChannel(int rank, int size, std::map<int, Link> links, bool second_hand,
              const ChannelOptions& options)
      : rank_(rank),
        size_(size),
        options_(options),
        star_(std::make_unique<Star>(rank, size, std::move(links), second_hand, options)) {}

  // Opens this rank's gate, and learns where the others' are. Collective.
  void Introduce(const std::string& key, const Bearings& bearings) {
    Directory directory{{}, key, bearings.home};
    Gate gate = OpenGate(directory);
    directory.contacts = ReadCards(star_->AllGather("joining", MakeCard(bearings, gate)), bearings);
    star_->Open(std::move(directory), std::move(gate));
  }

  ~StarChannel() override {
    if (inherited()) std::ignore = star_.release();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::vector<std::string> AllGather(std::string_view topic, std::string_view bytes) override {
    CheckProcess();
    return star_->AllGather(topic, bytes);
  }

  void Contribute(std::string_view topic, std::string_view bytes) override {
    CheckProcess();
    star_->Contribute(topic, bytes);
  }

  std::unique_ptr<Channel> Split(const std::vector<int>& members,
                                 const ChannelOptions& options) override {
    if (members.empty() || members.front() < 0 || members.back() >= size_ ||
        std::ranges::adjacent_find(members, std::greater_equal()) != members.end()) {
      throw Error(ErrorCode::kInvalidArgument, "a group's ranks must be sorted and in range");
    }
    CheckProcess();
    options_.health->Check();
    const Directory directory = star_->directory();
    const bool is_member = std::ranges::binary_search(members, rank_);
    Gate gate = is_member ? OpenGate(directory) : Gate();
    const std::vector<std::string> all = AllGather("starting a group", gate.endpoint().bytes());
    const std::string purpose = "group " + std::to_string(groups_++);
    std::unique_ptr<StarChannel> group;
    if (is_member) {
      std::vector<std::string> addresses;
      addresses.reserve(members.size());
      for (const int member : members) addresses.push_back(all[member]);
      const auto rank = static_cast<int>(std::ranges::find(members, rank_) - members.begin());
      try {
        group = Descend(
            {rank, members, {}, directory.Descend(purpose, members, addresses), std::move(gate)},
            options);
        Connect(*group, members);
      } catch (const Error& error) {
        Abandon(group.get(), members, options_.health->Fail(Blame(rank_, error)));
      }
    }
    // Keeps a rank from failing this channel while members still depend on it. It outlasts their
    // meeting, whose timeout names the rank at fault rather than one who waits for it.
    try {
      star_->AllGather("finishing a group", {}, 2 * GraceFor(options_.timeout));
    } catch (const Error& error) {
      Abandon(group.get(), members, error);
    }
    return group;
  }

  Subset Regroup(const ChannelOptions& options) override {
    CheckProcess();
    Succession succession;
    try {
      succession = star_->Regroup(options);
    } catch (const Error& error) {
      throw Explain(error);
    }
    std::vector<int> members = succession.members;
    std::unique_ptr<StarChannel> channel = Descend(std::move(succession), options);
    // A leader may die having sent the list to only some. They must not go on beside the rest.
    try {
      channel->star_->AllGather("gathering the survivors", {}, GraceFor(options.timeout));
    } catch (const Error& error) {
      throw options.health->ForParent(error);
    }
    return {std::move(channel), std::move(members)};
  }

  void SetTick(Tick tick) override {
    if (!inherited()) star_->SetTick(std::move(tick));
  }

  void CountCall() override { star_->CountCall(); }

  void SetProgress(Progress progress) override {
    if (!inherited()) star_->SetProgress(std::move(progress));
  }

  std::vector<std::optional<uint64_t>> Survey(std::chrono::nanoseconds patience) override {
    return inherited() ? std::vector<std::optional<uint64_t>>(size_) : star_->Survey(patience);
  }

  Error Explain(const Error& error) const override { return options_.health->Explain(error); }

 private:
  bool inherited() const { return star_->inherited(); }

  void CheckProcess() const {
    if (!inherited()) return;
    throw Error(ErrorCode::kInvalidState,
                "a communicator cannot be used in a process that was forked after it was made");
  }

  // The peers are about to wait for this rank.
  Gate OpenGate(const Directory& directory) const {
    try {
      return directory.OpenGate();
    } catch (const Error& error) {
      throw Error(options_.health->Fail(Blame(rank_, error)));
    }
  }

  std::unique_ptr<StarChannel> Descend(Succession share, const ChannelOptions& options) const {
    options.health->DescendFrom(*options_.health, share.members);
    // A leader's links may still bring what its guests sent before they had the list.
    auto child = std::make_unique<StarChannel>(share.rank, std::ssize(share.members),
                                               std::move(share.links), share.rank == 0, options);
    child->star_->Open(std::move(share.directory), std::move(share.gate));
    return child;
  }

  // Throws `cause`, which ended the making of a group. It becomes the group's failure too, since a
  // member that has got further would otherwise blame this rank for leaving.
  [[noreturn]] static void Abandon(const StarChannel* group, const std::vector<int>& members,
                                   const Error& cause) {
    if (group != nullptr) {
      const auto culprit = std::ranges::find(members, cause.rank());
      group->options_.health->Fail(
          {cause.code(), std::string("in the parent, ") + cause.what(),
           culprit == members.end() ? kNoRank : static_cast<int>(culprit - members.begin())});
    }
    throw Error(cause);
  }

  // Only the group's first rank knows who is missing, so the others are more patient.
  void Connect(StarChannel& group, const std::vector<int>& members) const {
    std::chrono::nanoseconds limit = Capped(options_.timeout);
    if (group.rank_ != 0) limit += GraceFor(options_.timeout);
    Stopwatch stopwatch(kSlice);
    while (const std::optional<int> missing = group.star_->Connect()) {
      CheckWait(options_, rank_);
      if (stopwatch.Elapsed() < limit) continue;
      throw Annotated(TimeoutError(rank_, members[*missing], options_.timeout),
                      "connecting a group; ranks must be able to reach each other's private ports");
    }
  }

  const int rank_;
  const int size_;
  const ChannelOptions options_;
  int64_t groups_ = 0;
  std::unique_ptr<Star> star_;
};

}  // namespace

std::unique_ptr<Channel> MakeChannel(Membership membership, const ChannelOptions& options) {
  auto channel = std::make_unique<StarChannel>(membership.rank, membership.size,
                                               std::move(membership.links), false, options);
  channel->Introduce(membership.key, membership.bearings);
  return channel;
}

}  // namespace allfold::bootstrap
