// How the survivors of a failed channel find each other. tests/models/survivors.pml checks it.
//
// A rank is present while it has called and is heard from. Each asks lower ranks until one is
// present, and follows the lowest. A rank with nobody to follow leads, and asks everyone. It waits
// until each rank is present or gone, or until the earliest of their deadlines, and then sends the
// present ones the list. Their links become those of the new channel.
//
// Timing decides who leads, so there may be two leaders. Still at most one channel comes of it:
//
// - A rank accepts one list, and closes its gate. The new channel counts only once all on the list
//   have taken its first step, so two channels have no rank in common.
// - A leader sees to it that each rank that is neither on its list nor gone has a notice in its
//   kernel, then reads what its own kernel holds, and only then sends the list. Of two leaders that
//   leave each other out, at least one finds a notice. So does a rank that wakes, or calls, when
//   the others have long since ended.
//
// Only a partition keeps a notice from arriving. With a quorum, lists are too long to be disjoint.
#ifndef ALLFOLD_CORE_BOOTSTRAP_ROLL_CALL_H_
#define ALLFOLD_CORE_BOOTSTRAP_ROLL_CALL_H_

#include <map>
#include <vector>

#include "core/bootstrap/channel.h"
#include "core/bootstrap/mesh.h"

namespace allfold::bootstrap {

// One rank's share of a channel that is made from another.
struct Succession {
  int rank = 0;
  std::vector<int> members;   // Each rank's number in the other.
  std::map<int, Link> links;  // Those between rank 0 and the rest, by the new numbers.
  Directory directory;
  Gate gate;
};

// The caller must close the mesh afterwards, whatever the outcome.
Succession RollCall(Mesh& mesh, const ChannelOptions& options);

// The leader may not reach every rank. So the survivors, and those that they tell, send a notice
// with the list to each rank that they have a link with and that is not on it.
void PassOnNotice(Mesh& mesh, const Message& notice);

// What `rank` makes of a notice.
Error LeftOutError(int rank);

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_ROLL_CALL_H_
