// Who is at fault when ranks disagree: one that differs from a strict majority, or nobody. A rank
// that did as most others did is never named, whatever its number and whoever noticed first.
#ifndef ALLFOLD_CORE_BOOTSTRAP_MAJORITY_H_
#define ALLFOLD_CORE_BOOTSTRAP_MAJORITY_H_

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "core/base/error.h"

namespace allfold::bootstrap {

struct Dissent {
  int odd;       // The lowest rank that differs from `usual`.
  int usual;     // The lowest rank with the most common view.
  int at_fault;  // `odd`, or kNoRank.
};

// `views` has an entry for each rank, which is empty while that rank's view is unknown. Gives
// nothing if those that are known agree. Of two ranks in all, the second is held to the first.
template <typename View>
std::optional<Dissent> FindDissent(const std::vector<std::optional<View>>& views) {
  std::map<View, size_t> counts;
  for (const std::optional<View>& view : views) {
    if (view) ++counts[*view];
  }
  if (counts.size() < 2) return std::nullopt;
  const auto support = [&](const std::optional<View>& view) { return view ? counts[*view] : 0; };
  const auto usual = std::ranges::max_element(views, {}, support);
  const auto differs = [&](const std::optional<View>& view) { return view && view != *usual; };
  const auto odd = static_cast<int>(std::ranges::find_if(views, differs) - views.begin());
  const bool clear = 2 * support(*usual) > views.size() || views.size() == 2;
  return Dissent{odd, static_cast<int>(usual - views.begin()), clear ? odd : kNoRank};
}

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_MAJORITY_H_
