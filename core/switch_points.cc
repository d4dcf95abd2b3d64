#include "core/switch_points.h"

#include <array>

namespace allfold {
namespace {

constexpr uint64_t kKiB = 1024;
constexpr uint64_t kMiB = 1024 * kKiB;

// For up to 2, 4 and 8 ranks. The first table comes from the link model in docs/routing.md, and the
// second from measurements.
constexpr std::array<SwitchPoints, 3> kSeparateGpus = {{
    {4 * kMiB, 4 * kMiB, 8 * kMiB},
    {384 * kKiB, 4 * kMiB, 8 * kMiB},
    {128 * kKiB, 4 * kMiB, 8 * kMiB},
}};
constexpr std::array<SwitchPoints, 3> kSharedGpu = {{
    {1 * kMiB, 4 * kMiB, UINT64_MAX},
    {128 * kKiB, 2 * kMiB, UINT64_MAX},
    {32 * kKiB, 1 * kMiB, UINT64_MAX},
}};

}  // namespace

SwitchPoints DefaultCudaSwitchPoints(int world_size, bool shared_gpu) {
  const auto& rows = shared_gpu ? kSharedGpu : kSeparateGpus;
  if (world_size <= 2) return rows[0];
  return world_size <= 4 ? rows[1] : rows[2];
}

}  // namespace allfold
