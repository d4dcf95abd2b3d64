#include "core/bootstrap/star_channel.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/bootstrap/rendezvous.h"
#include "core/bootstrap/roll_call.h"
#include "core/bootstrap/star.h"
#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {
namespace {

class StarChannel final : public Channel {
 public:
  StarChannel(Membership membership, const ChannelOptions& options)
      : rank_(membership.rank),
        size_(static_cast<int>(membership.members.size())),
        options_(options),
        directory_(std::move(membership.directory)),
        star_(std::make_unique<Star>(rank_, size_, std::move(membership.links), options)) {}

  // A forked child has the star's memory without its thread, and perhaps with its locks held.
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
    Barrier("starting a group");
    std::unique_ptr<Channel> group;
    try {
      if (std::ranges::binary_search(members, rank_)) group = MakeChannel(Meet(members), options);
    } catch (const Error& error) {
      throw Error(options_.health->Fail(error));
    }
    // Keeps a rank from failing this channel while members still depend on it. It outlasts their
    // meeting, whose timeout names the rank at fault rather than one who waits for it.
    star_->AllGather("finishing a group", {}, 2 * kGrace);
    return group;
  }

  Subset Regroup(const ChannelOptions& options) override {
    CheckProcess();
    if (!directory_.gate.is_open()) {
      throw Error(ErrorCode::kInvalidState,
                  "the survivors of a communicator can be gathered only once, and " +
                      RankName(rank_) + " has already tried");
    }
    Membership membership = RollCall(rank_, std::exchange(directory_, {}), options);
    std::vector<int> members = membership.members;
    std::unique_ptr<Channel> channel = MakeChannel(std::move(membership), options);
    // A leader may die having welcomed only some. They must not go on beside the rest.
    channel->Barrier("gathering the survivors");
    return {std::move(channel), std::move(members)};
  }

  void SetTick(Tick tick) override {
    if (!inherited()) star_->SetTick(std::move(tick));
  }

  void CountCall() override { star_->CountCall(); }

  void SetProgress(uint64_t progress) override { star_->SetProgress(progress); }

  std::vector<std::optional<uint64_t>> Survey(std::chrono::nanoseconds patience) override {
    return inherited() ? std::vector<std::optional<uint64_t>>(size_) : star_->Survey(patience);
  }

 private:
  bool inherited() const { return generation_ != ForkGeneration(); }

  void CheckProcess() const {
    if (!inherited()) return;
    throw Error(ErrorCode::kInvalidState,
                "a communicator cannot be used in a process that was forked after it was made");
  }

  Membership Meet(const std::vector<int>& members) {
    const Meeting meeting{.endpoints = {directory_.addresses[members[0]]},
                          .credentials = directory_.CredentialsFor("split"),
                          .members = members,
                          .rank = rank_,
                          .is_split = true};
    return rank_ == members[0] ? Host(meeting, directory_.gate, options_)
                               : Visit(meeting, options_);
  }

  const int rank_;
  const int size_;
  const ChannelOptions options_;
  const uint64_t generation_ = ForkGeneration();
  Directory directory_;
  std::unique_ptr<Star> star_;
};

}  // namespace

std::unique_ptr<Channel> MakeChannel(Membership membership, const ChannelOptions& options) {
  return std::make_unique<StarChannel>(std::move(membership), options);
}

}  // namespace allfold::bootstrap
