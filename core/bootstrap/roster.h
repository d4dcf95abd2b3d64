// What the ranks that came to a join said of themselves, and who is at fault if it does not fit.
#ifndef ALLFOLD_CORE_BOOTSTRAP_ROSTER_H_
#define ALLFOLD_CORE_BOOTSTRAP_ROSTER_H_

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "core/base/error.h"
#include "core/bootstrap/message.h"

namespace allfold::bootstrap {

// Rank 0 keeps it, but its word counts for no more than another's.
class Roster {
 public:
  explicit Roster(int size);

  // Returns whether the rank fits in with rank 0 and with those that came before.
  bool Add(const Message& hello);

  // How many more ranks there are, going by the largest world size that any gave.
  int64_t awaited() const;

  // The verdict on those that have come.
  std::optional<Error> Fault() const;

 private:
  struct Claim {
    int rank;
    int64_t version;
    int64_t size;
  };

  std::optional<Error> Disagreement(const char* what, int64_t Claim::* field) const;

  std::vector<Claim> claims_;  // Rank 0's is the first.
  std::set<int> ranks_{0};
  int64_t largest_size_;
  std::optional<Error> misfit_;
};

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_ROSTER_H_
