// The one implementation of Channel.
#ifndef ALLFOLD_CORE_BOOTSTRAP_STAR_CHANNEL_H_
#define ALLFOLD_CORE_BOOTSTRAP_STAR_CHANNEL_H_

#include <memory>

#include "core/bootstrap/channel.h"
#include "core/bootstrap/membership.h"

namespace allfold::bootstrap {

// Collective.
std::unique_ptr<Channel> MakeChannel(Membership membership, const ChannelOptions& options);

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_STAR_CHANNEL_H_
