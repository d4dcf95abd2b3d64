// An NVML for link_test, whose GPUs have the UUIDs GPU-0N0123..., with N from 0 to 5:
//   0, 1, 2   on an NVSwitch, PCIe 5 x16
//   3, 4      bridged to each other, PCIe 4 x8
//   5         a virtual GPU, which answers no question
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

constexpr int kSuccess = 0;
constexpr int kUninitialized = 1;
constexpr int kInvalidArgument = 2;
constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;
constexpr int kNoDriver = 9;

constexpr int kIslands[] = {1, 1, 1, 2, 2, 0};
bool initialised = false;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
EXPORTED const char* nvmlErrorString(int status) {
  if (status == kNoDriver) return "Driver Not Loaded";
  return status == kNotFound ? "Not Found" : "Not Supported";
}

EXPORTED int nvmlInit_v2() {
  initialised = std::getenv("FAKE_NVML_NO_DRIVER") == nullptr;
  return initialised ? kSuccess : kNoDriver;
}

EXPORTED int nvmlDeviceGetHandleByUUID(const char* uuid, const int** gpu) {
  if (!initialised) return kUninitialized;
  for (int i = 0; i < 6; ++i) {
    char known[64];
    std::snprintf(known, sizeof(known), "GPU-0%d012345-6789-abcd-ef00-000000000000", i);
    if (std::strcmp(uuid, known) != 0) continue;
    *gpu = &kIslands[i];
    return kSuccess;
  }
  return kNotFound;
}

// All of them can read and write each other, so only the right capability tells them apart.
EXPORTED int nvmlDeviceGetP2PStatus(const int* from, const int* to, int capability, int* status) {
  if (from == to) return kInvalidArgument;
  if (*from == 0 || *to == 0) return kNotSupported;
  *status = capability != 2 || *from == *to ? 0 : 5;
  return kSuccess;
}

EXPORTED int nvmlDeviceGetMaxPcieLinkGeneration(const int* gpu, unsigned* generation) {
  *generation = *gpu == 1 ? 5 : 4;
  return *gpu == 0 ? kNotSupported : kSuccess;
}

EXPORTED int nvmlDeviceGetCurrPcieLinkWidth(const int* gpu, unsigned* width) {
  *width = *gpu == 1 ? 16 : 8;
  return kSuccess;
}
// NOLINTEND(readability-identifier-naming)
