#include "core/device/devices.h"

#include <bit>

#include "core/base/error.h"
#include "core/base/standard_descriptors.h"
#include "core/device/runtime.h"

namespace allfold::device {

int Count() {
  ReserveStandardDescriptors();  // This is what starts CUDA, which keeps descriptors open.
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

std::string WhyNone() {
  int version = 0;
  if (cudaDriverGetVersion(&version) != cudaSuccess || version == 0)
    return "no CUDA driver was found";
  int count = 0;
  return cudaGetErrorString(cudaGetDeviceCount(&count));
}

void CheckOrdinal(int device) {
  const int count = Count();
  if (device >= 0 && device < count) return;
  throw Error(
      ErrorCode::kInvalidArgument,
      "there is no CUDA device " + std::to_string(device) + ": " +
          (count == 0 ? WhyNone() : "this process sees devices 0 to " + std::to_string(count - 1)));
}

Description Describe(int device) {
  cudaDeviceProp properties{};
  Check(cudaGetDeviceProperties(&properties, device), "examining the CUDA device");
  return {.name = properties.name,
          .uuid = std::bit_cast<decltype(Description::uuid)>(properties.uuid),
          .major = properties.major,
          .minor = properties.minor,
          .multiprocessors = properties.multiProcessorCount,
          .memory = properties.totalGlobalMem};
}

}  // namespace allfold::device
