#include "core/bootstrap/roster.h"

#include <algorithm>
#include <string>

#include "core/bootstrap/majority.h"
#include "core/bootstrap/waiting.h"

namespace allfold::bootstrap {

Roster::Roster(int size) : claims_{{0, kProtocolVersion, size}}, largest_size_(size) {}

bool Roster::Add(const Message& hello) {
  const auto rank = static_cast<int>(std::clamp<int64_t>(hello.Number(1), kNoRank, kMaxWorldSize));
  const int64_t own_size = claims_[0].size;
  const bool readable = hello.Number(0) == kProtocolVersion;
  const int64_t size = readable ? hello.Number(2) : own_size;
  claims_.push_back({rank, hello.Number(0), size});
  largest_size_ = std::max(largest_size_, std::min<int64_t>(size, kMaxWorldSize));
  if (!readable || size != own_size) return false;
  const bool in_range = rank >= 0 && rank < size;
  if (in_range && ranks_.insert(rank).second) return true;
  if (misfit_) return false;
  misfit_ =
      !in_range
          ? MalformedError(rank)
          : Error(
                ErrorCode::kMismatch,
                "duplicate rank: " + RankName(rank) +
                    " joined twice; give each rank its own number, and each job its own ID or port",
                rank);
  return false;
}

int64_t Roster::awaited() const { return largest_size_ - std::ssize(claims_); }

std::optional<Error> Roster::Fault() const {
  if (auto error = Disagreement("allfold protocol version", &Claim::version)) return error;
  if (auto error = Disagreement("world size", &Claim::size)) return error;
  return misfit_;
}

// The majority must be one of the job that its members believe in, whether or not all have come.
std::optional<Error> Roster::Disagreement(const char* what, int64_t Claim::* field) const {
  std::vector<std::optional<int64_t>> views;
  views.reserve(claims_.size());
  for (const Claim& claim : claims_) views.emplace_back(claim.*field);
  std::optional<Dissent> dissent = FindDissent(views);
  if (!dissent) return std::nullopt;
  const int64_t believed = std::min(claims_[dissent->usual].size, largest_size_);
  views.resize(std::max(std::ssize(views), believed));
  dissent = FindDissent(views).value_or(*dissent);
  const Claim& odd = claims_[dissent->odd];
  const Claim& usual = claims_[dissent->usual];
  // A rank with a higher number shows that there are more than two, whatever rank 0 believes.
  const bool clear = dissent->at_fault != kNoRank && (views.size() > 2 || odd.rank == 1);
  return Error(ErrorCode::kMismatch,
               RankName(odd.rank) + " has " + what + " " + std::to_string(odd.*field) + " but " +
                   RankName(usual.rank) + " has " + std::to_string(usual.*field) +
                   "; every rank must have the same",
               clear ? odd.rank : kNoRank);
}

}  // namespace allfold::bootstrap
