// A communicator's configuration, resolved from its options, the environment and the defaults.
#ifndef ALLFOLD_CORE_CONFIG_SETTINGS_H_
#define ALLFOLD_CORE_CONFIG_SETTINGS_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "core/base/log.h"
#include "core/call/call.h"

namespace allfold {

inline constexpr int kCpuDevice = -1;
inline constexpr int kAutoDevice = -2;

enum class BackendChoice : uint8_t { kAuto, kNative, kNccl };
enum class WorkspaceMemory : uint8_t { kAuto, kDevice, kHost };

// An empty optional is "auto".
struct Settings : LogSettings {
  // All ranks must agree on these.
  bool deterministic = false;
  BackendChoice backend = BackendChoice::kAuto;
  std::optional<Algorithm> algorithm;            // One of the native three, or kTwoLevel.
  uint64_t workspace_size = uint64_t{32} << 20;  // For each rank; at least 1 MiB.
  WorkspaceMemory workspace_memory = WorkspaceMemory::kAuto;  // Of GPU ranks.
  std::optional<uint64_t> one_shot_max_size;
  std::optional<uint64_t> two_shot_max_size;
  std::optional<uint64_t> native_max_size;
  std::optional<uint64_t> two_level_min_size;
  std::optional<uint64_t> two_level_max_size;
  std::optional<int> max_blocks;
  bool nccl_check_calls = false;
  bool quorum = false;

  // These may differ between ranks.
  int device = kAutoDevice;
  std::chrono::nanoseconds timeout = std::chrono::seconds(300);
  bool dependent_launch = true;
  bool order_graphs = true;
  std::string token;
  std::string listen_address;
  std::optional<uint16_t> join_port;
  std::string host_id;  // Stands in for the machine's identity when not empty.
  std::string nccl_library;
  std::string ucx_library;
  std::function<bool()> interrupted;  // May be empty.

  // The options "testing.<name>", which reach states that are otherwise days or a broken machine
  // away. They are not part of the API, and have no environment variable.
  struct Testing {
    uint32_t first_epoch = 0;
    bool fail_peer_check = false;
    bool fail_host_check = false;
    std::optional<int> max_regions;
  } testing;
};

}  // namespace allfold

#endif  // ALLFOLD_CORE_CONFIG_SETTINGS_H_
