#include "tests/multirank/fault_plan.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "tests/support/rank.h"

namespace allfold::multirank {
namespace {

constexpr auto kLost = ALLFOLD_ERROR_CODE_PEER_LOST;
constexpr auto kAborted = ALLFOLD_ERROR_CODE_ABORTED;
constexpr auto kTimeout = ALLFOLD_ERROR_CODE_TIMEOUT;

// In the order of Fault. A silent fault costs seconds where another costs milliseconds.
// clang-format off
constexpr std::array kFaults = {
    //          name        process silent sudden survives
    FaultTraits{"none",     false,  false, false, true,  ALLFOLD_ERROR_CODE_OK,       0, 76},
    FaultTraits{"kill",     true,   false, true,  false, kLost,                       26, 18},
    FaultTraits{"exit",     true,   false, false, false, kLost,                       8, 0},
    FaultTraits{"free",     false,  false, false, false, kLost,                       13, 0},
    FaultTraits{"abort",    false,  false, true,  true,  kAborted,                    18, 0},
    FaultTraits{"mismatch", false,  false, false, true,  ALLFOLD_ERROR_CODE_MISMATCH, 13, 0},
    FaultTraits{"late",     false,  true,  false, true,  kTimeout,                    3, 1},
    FaultTraits{"stop",     true,   true,  true,  false, kTimeout,                    4, 1},
    FaultTraits{"hiccup",   true,   false, true,  true,  kAborted,                    7, 0},
    FaultTraits{"nap",      true,   true,  true,  false, kTimeout,                    5, 3},
    FaultTraits{"sleep",    true,   true,  true,  false, kTimeout,                    3, 1},
};
// clang-format on

constexpr std::array kOriginNames = {"joined", "group", "survivors"};
constexpr std::array kActivityNames = {"calls", "restarts", "groups", "joining"};

// An index, with a chance in proportion to its weight.
size_t Choose(Random& random, const std::vector<int>& weights) {
  auto left = static_cast<int>(random.Below(std::reduce(weights.begin(), weights.end())));
  size_t index = 0;
  while ((left -= weights[index]) >= 0) ++index;
  return index;
}

Blow DrawBlow(Random& random, const Layout& layout, const std::vector<int32_t>& targets,
              int FaultTraits::* weight) {
  std::vector<int> weights(kFaults.size());
  std::ranges::transform(kFaults, weights.begin(), [&](const FaultTraits& fault) {
    if (!fault.needs_process) return 2 * (fault.*weight);
    // A process that replaces one needs a new CUDA context, and the driver makes one at a time.
    if (layout.on_gpu()) return fault.*weight;
    return layout.ranks_per_process() > 1 ? 0 : 2 * (fault.*weight);
  });
  const uint64_t microseconds = layout.on_gpu() ? 400'000 : 16'000;
  const uint64_t scale = random.Below(7);
  // The lowest rank has the most to do in joining and in gathering, so it is hit more often.
  return {.fault = static_cast<Fault>(Choose(random, weights)),
          .victim = targets[random.OneIn(4) ? 0 : random.Below(targets.size())],
          .delay = 1e-6 * static_cast<double>(random.Below(microseconds >> scale)),
          .wake = 0.01 * static_cast<double>(random.Below(130))};
}

std::string DescribeBlow(const Blow& blow) {
  if (blow.fault == Fault::kNone) return blow->name;
  return Text(blow->name, "@", blow.victim);
}

}  // namespace

const FaultTraits& TraitsOf(Fault fault) { return kFaults.at(static_cast<size_t>(fault)); }

FaultPlan::FaultPlan(const Layout& layout, int round) : members(layout.ranks) {
  Random random((static_cast<uint64_t>(round) * kMaxRanks) + layout.ranks);
  // NCCL takes a second or so to start, and each choice but the first starts it once more.
  const bool nccl = layout.route == Route::kNccl;
  origin = static_cast<Origin>(Choose(random, {nccl ? 30 : 4, 1, 1}));
  std::iota(members.begin(), members.end(), 0);
  for (int i = 0; origin == Origin::kGroup && i < 2 && members.size() > 2 && random.OneIn(2); ++i) {
    members.erase(members.begin() + static_cast<int>(random.Below(members.size())));
  }
  first = DrawBlow(random, layout, members, &FaultTraits::first_weight);

  // On a GPU a timeout that is short enough to wait for is too short to start a back end in.
  const bool only_calls = first.fault == Fault::kMismatch || (layout.on_gpu() && first->silent);
  const bool may_join = origin == Origin::kJoined && first->sudden && !layout.on_gpu();
  if (!only_calls) {
    activity = static_cast<Activity>(Choose(random, {nccl ? 16 : 5, 2, 2, may_join ? 1 : 0}));
  }
  step = static_cast<int>(random.Below(layout.on_gpu() && activity != Activity::kCalls ? 2 : 5));
  frees_early = random.OneIn(2);

  // One healthy rank remains at the least.
  std::vector<int32_t> targets = members;
  if (first->needs_process || !first->survives) std::erase(targets, first.victim);
  if (targets.size() < 2) return;
  second = DrawBlow(random, layout, targets, &FaultTraits::second_weight);
  if (second.fault == Fault::kNone) second.victim = ALLFOLD_RANK_NONE;
}

bool FaultPlan::IsHealthy(int rank) const {
  return std::ranges::count(members, rank) > 0 && rank != second.victim &&
         (rank != first.victim || first->survives);
}

std::string FaultPlan::Describe() const {
  std::string ranks;
  for (const int member : members) ranks += Text(ranks.empty() ? "" : ",", member);
  return Text("fault=", DescribeBlow(first), " second=", DescribeBlow(second),
              " during=", kActivityNames.at(static_cast<size_t>(activity)),
              " origin=", kOriginNames.at(static_cast<size_t>(origin)), " ranks=", ranks);
}

}  // namespace allfold::multirank
