// What a launcher's environment says about this rank and where to meet the others.
#ifndef ALLFOLD_CORE_BOOTSTRAP_LAUNCHER_H_
#define ALLFOLD_CORE_BOOTSTRAP_LAUNCHER_H_

#include <cstdint>
#include <optional>
#include <string>

#include "core/bootstrap/endpoint.h"
#include "core/bootstrap/unique_id.h"

namespace allfold::bootstrap {

struct Launch {
  int rank = 0;
  int world_size = 0;
  std::optional<Invitation> invitation{};  // If there is one, the rest is not used.
  std::optional<HostPort> address{};       // None for a launch on one machine.
  std::string job{};                       // The same on all ranks, and not on another job's.
};

// Throws kInvalidArgument, naming the variable, if one is bad or there is no launcher. A `port`
// other than 0 is used unless ALLFOLD_ADDRESS or the ID has one.
Launch ReadLaunch(uint16_t port = 0);

// Each is empty if its variable is missing or bad.
struct LauncherPlace {
  std::optional<int> rank;
  std::optional<int> world_size;
};

// Empty exactly when ReadLaunch would find no launcher. The command asks before it starts ranks.
std::optional<LauncherPlace> FindLauncherPlace();

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_LAUNCHER_H_
