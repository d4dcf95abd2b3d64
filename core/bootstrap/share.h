// Hands file descriptors to the other ranks of a machine, and to no one else.
#ifndef ALLFOLD_CORE_BOOTSTRAP_SHARE_H_
#define ALLFOLD_CORE_BOOTSTRAP_SHARE_H_

#include <vector>

#include "core/bootstrap/channel.h"
#include "core/bootstrap/descriptor.h"

namespace allfold::bootstrap {

// Offers `fd`, or nothing if it is negative, and returns a copy of each other rank's. An entry is
// invalid for this rank itself, for one that offered nothing, and for one that is out of reach
// (in another network namespace). Collective.
std::vector<Descriptor> ShareDescriptors(Channel& channel, int fd);

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_SHARE_H_
