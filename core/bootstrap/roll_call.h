// How the survivors of a failed channel find each other.
//
// Each dials the gates of the lowest ranks until one answers. A refused connection shows a dead
// rank, and one that is accepted but not answered shows a rank that is stopped or has not called
// yet. So the lowest rank that is present hears from all the others. It welcomes them once every
// rank is present or dead, or at the earliest of their deadlines.
//
// A silent rank may wake when the others have closed their gates, and would take them for dead. So
// the leader first leaves a notice in the queue of each silent gate, then reads its own queue, and
// only then welcomes. Of two leaders that leave each other out, at least one finds a notice.
#ifndef ALLFOLD_CORE_BOOTSTRAP_ROLL_CALL_H_
#define ALLFOLD_CORE_BOOTSTRAP_ROLL_CALL_H_

#include "core/bootstrap/channel.h"
#include "core/bootstrap/membership.h"

namespace allfold::bootstrap {

// Closes the directory's gate, whatever the outcome.
Membership RollCall(int rank, Directory directory, const ChannelOptions& options);

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_ROLL_CALL_H_
