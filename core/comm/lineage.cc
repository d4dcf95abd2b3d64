#include "core/comm/lineage.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
#include <utility>

#include "core/base/error.h"
#include "core/call/arguments.h"

namespace allfold {

// What one rank has made from one join.
struct Lineage::Family {
  std::mutex mutex;
  std::map<std::string, std::weak_ptr<Communicator>> members;
};

Lineage::Lineage(int world_size) : family_(std::make_shared<Family>()), parent_ranks_(world_size) {
  std::iota(parent_ranks_.begin(), parent_ranks_.end(), 0);
  join_ranks_ = parent_ranks_;
}

Lineage Lineage::NextGroup(const std::vector<int>& members) {
  return Child("g" + std::to_string(groups_++), members);
}

// Ranks that fail at different moments have counted different numbers of groups, and ranks that
// cannot reach each other form separate successors.
Lineage Lineage::NextSuccessor(const std::vector<int>& members) {
  return Child("s" + std::to_string(successors_++) + "." + std::to_string(members.front()),
               members);
}

Lineage Lineage::Child(const std::string& step, const std::vector<int>& members) const {
  Lineage child;
  child.family_ = family_;
  child.name_ = name_ + step + "/";
  child.parent_ranks_ = members;
  for (const int member : members) child.join_ranks_.push_back(join_ranks_[member]);
  return child;
}

void Lineage::Enroll(const std::shared_ptr<Communicator>& communicator) const {
  const std::scoped_lock lock(family_->mutex);
  std::erase_if(family_->members, [](const auto& member) { return member.second.expired(); });
  family_->members[name_] = communicator;
}

std::vector<Lineage::Descendant> Lineage::Descendants() const {
  std::vector<Descendant> descendants;
  const std::scoped_lock lock(family_->mutex);
  for (const auto& [name, member] : family_->members) {
    if (name == name_ || !name.starts_with(name_)) continue;
    if (auto alive = member.lock()) descendants.push_back({name, std::move(alive)});
  }
  return descendants;
}

int Lineage::ParentRank(int rank) const {
  CheckRank("rank", rank, static_cast<int>(parent_ranks_.size()));
  return parent_ranks_[rank];
}

int Lineage::Translate(int rank, const Lineage& other) const {
  CheckRank("rank", rank, static_cast<int>(join_ranks_.size()));
  if (family_ != other.family_) {
    throw Error(ErrorCode::kInvalidArgument, "the two communicators do not descend from one join");
  }
  const auto found = std::ranges::find(other.join_ranks_, join_ranks_[rank]);
  return found == other.join_ranks_.end() ? kNoRank
                                          : static_cast<int>(found - other.join_ranks_.begin());
}

}  // namespace allfold
