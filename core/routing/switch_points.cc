#include "core/routing/switch_points.h"

#include <algorithm>
#include <array>
#include <bit>

namespace allfold {
namespace {

constexpr uint64_t kKiB = 1024;
constexpr uint64_t kMiB = 1024 * kKiB;

// For up to 2, up to 4, and more ranks. The first table comes from the link model in
// docs/routing.md, and the second from measurements.
constexpr std::array<SwitchPoints, 3> kNvlink = {{
    {4 * kMiB, 4 * kMiB, 8 * kMiB},
    {384 * kKiB, 4 * kMiB, 8 * kMiB},
    {128 * kKiB, 4 * kMiB, 8 * kMiB},
}};
constexpr std::array<SwitchPoints, 3> kSharedGpu = {{
    {1 * kMiB, 4 * kMiB, UINT64_MAX},
    {128 * kKiB, 2 * kMiB, UINT64_MAX},
    {32 * kKiB, 1 * kMiB, UINT64_MAX},
}};
// One-shot saves a round, but with W ranks each adds W times as much as in two-shot.
constexpr std::array<SwitchPoints, 3> kCpu = {{
    {16 * kKiB, UINT64_MAX, UINT64_MAX},
    {1 * kKiB, UINT64_MAX, UINT64_MAX},
    {512, UINT64_MAX, UINT64_MAX},
}};

// In microseconds. Through host memory a trip is a write and then a read, and a relay's barrier
// adds a fence and a second read.
constexpr double kPcieTrip = 2;
constexpr double kRelayBarrier = 4;
// Measured. One GPU's accesses to a line of host memory take turns, so its ranks' flags do too.
constexpr double kSharedRelayBarrier = 6;

uint64_t WholeKib(double bytes) { return static_cast<uint64_t>(bytes) / kKiB * kKiB; }

// How many more copies of the message a rank sends in one-shot than in two-shot.
double ExtraCopies(double ranks) { return (ranks - 1) * (1 - 2 / ranks); }
double TwoShotCopies(double ranks) { return 2 * (ranks - 1) / ranks; }

}  // namespace

SwitchPoints DefaultSwitchPoints(int world_size, bool on_gpu, bool shared_gpu) {
  const auto& gpu_rows = shared_gpu ? kSharedGpu : kNvlink;
  const auto& rows = on_gpu ? gpu_rows : kCpu;
  if (world_size <= 2) return rows[0];
  return world_size <= 4 ? rows[1] : rows[2];
}

// docs/routing.md derives these two.
SwitchPoints PcieSwitchPoints(int world_size, int speed, int ranks_per_gpu) {
  speed /= ranks_per_gpu;
  if (world_size <= 2) return kNvlink[0];
  constexpr double kNcclStart = 8.4;
  constexpr double kNcclHop = 5.7;
  constexpr double kOwnLatency = 8;
  const double saved = kNcclStart + 2 * (world_size - 1) * kNcclHop - kOwnLatency;
  return {WholeKib(kPcieTrip * speed / ExtraCopies(world_size)), kNvlink[0].two_shot_max_size,
          WholeKib(saved * speed / TwoShotCopies(world_size))};
}

SwitchPoints HostMemorySwitchPoints(int world_size, int speed, int ranks_per_gpu) {
  speed /= ranks_per_gpu;
  const double barrier = ranks_per_gpu > 1 ? kSharedRelayBarrier : kRelayBarrier;
  const uint64_t native = kNvlink[0].native_max_size;
  if (world_size <= 2) {
    const uint64_t mailbox = WholeKib(barrier * speed);
    return {mailbox, mailbox, native};
  }
  return {WholeKib(kPcieTrip * speed / (2 * ExtraCopies(world_size))),
          WholeKib(2 * barrier * speed / TwoShotCopies(world_size)), native};
}

// docs/routing.md derives this. Times are in microseconds.
uint64_t DefaultTwoLevelMaxSize(int machines, int ranks_per_machine) {
  constexpr double kNcclHop = 0.6;
  constexpr double kNetworkHop = 5;
  constexpr double kOwnKernels = 7.5;
  constexpr double kFurtherPeer = 1;
  constexpr double kMargin = 2;
  constexpr double kLinkBytes = 370e3;  // In a microsecond, for each GPU.
  constexpr double kNetworkBytes = 45e3;

  const double ranks = ranks_per_machine;
  const double depth = std::bit_width(static_cast<unsigned>(machines)) - 1;
  const double tree = 2 * ((ranks - 1) * kNcclHop + depth * kNetworkHop);
  const double levels = kOwnKernels + kNetworkHop + (machines - 2) * kFurtherPeer;
  const double saved = tree - levels - kMargin;
  if (saved <= 0) return 0;

  // For each byte. NCCL keeps the links and the network busy at once, and two levels take turns.
  const double inside = 2 * (ranks - 1) / ranks / kLinkBytes;
  const double across = (machines - 1) / ranks / kNetworkBytes;
  const double lost = inside + across - std::max(inside, 2 * across / machines);
  return std::bit_floor(static_cast<uint64_t>(saved / lost));
}

// With W ranks one-shot sends W - 1 copies of the message, and two-shot 2 (W - 1) / W in twice as
// many parcels. A parcel costs TCP about as much as 32 KiB of data, so they break even at
// 32 KiB * W / (W - 2).
uint64_t DefaultUcxOneShotMaxSize(int world_size) {
  return world_size <= 2 ? UINT64_MAX : 32 * kKiB * world_size / (world_size - 2);
}

}  // namespace allfold
