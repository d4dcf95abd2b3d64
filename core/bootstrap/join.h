// The three ways to join. Each blocks until all ranks have arrived.
#ifndef ALLFOLD_CORE_BOOTSTRAP_JOIN_H_
#define ALLFOLD_CORE_BOOTSTRAP_JOIN_H_

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "core/bootstrap/channel.h"

namespace allfold::bootstrap {

using UniqueId = std::array<uint8_t, 128>;

// These matter only to ranks that meet over TCP.
struct JoinOptions {
  // Where rank 0 listens, if not at the address that the others dial: "host" or "host:port".
  std::string listen_address{};
  uint16_t launcher_port = 0;  // In place of the one that a launcher implies; 0 for none.
  // Hears once why a rank is kept waiting; may be empty.
  std::function<void(int rank, const std::string&)> warn{};
};

// An empty address stands for ALLFOLD_ADDRESS, or else for the ranks' own machine.
UniqueId GenerateUniqueId(const std::string& address);

std::unique_ptr<Channel> JoinById(const UniqueId& id, int rank, int world_size,
                                  const ChannelOptions& options, const JoinOptions& joining = {});

std::unique_ptr<Channel> JoinByAddress(const std::string& host, uint16_t port,
                                       const std::string& token, int rank, int world_size,
                                       const ChannelOptions& options,
                                       const JoinOptions& joining = {});

std::unique_ptr<Channel> JoinByLauncher(const std::string& token, const ChannelOptions& options,
                                        const JoinOptions& joining = {});

// This process's number among the launcher's ranks on this machine.
int LauncherLocalRank();

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_JOIN_H_
