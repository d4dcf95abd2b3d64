// The three ways to join. Each blocks until all ranks have arrived.
#ifndef ALLFOLD_CORE_BOOTSTRAP_JOIN_H_
#define ALLFOLD_CORE_BOOTSTRAP_JOIN_H_

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "core/bootstrap/channel.h"

namespace allfold::bootstrap {

using UniqueId = std::array<uint8_t, 128>;

// An empty address stands for ALLFOLD_ADDRESS, or else for the ranks' own machine.
UniqueId GenerateUniqueId(const std::string& address);

std::unique_ptr<Channel> JoinById(const UniqueId& id, int rank, int world_size,
                                  const ChannelOptions& options);

std::unique_ptr<Channel> JoinByAddress(const std::string& host, uint16_t port,
                                       const std::string& token, int rank, int world_size,
                                       const ChannelOptions& options);

std::unique_ptr<Channel> JoinByLauncher(const std::string& token, const ChannelOptions& options);

// This process's number among the launcher's ranks on this machine.
int LauncherLocalRank();

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_JOIN_H_
