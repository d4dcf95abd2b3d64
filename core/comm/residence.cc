#include "core/comm/residence.h"

#include <cuda.h>
#include <dlfcn.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <optional>
#include <ranges>
#include <string>

#include "core/base/error.h"
#include "core/config/settings.h"
#include "core/device/runtime.h"

namespace allfold {
namespace {

[[noreturn]] void Refuse(const Extent& extent, const std::string& problem) {
  throw Error(ErrorCode::kInvalidArgument, std::string(extent.name) + " " + problem);
}

bool CpuCanRead(const void* pointer) {
  char byte = 0;
  const iovec local = {&byte, 1};
  const iovec remote = {const_cast<void*>(pointer), 1};
  return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == 1;
}

bool Holds(const device::Allocation& allocation, const Extent& extent) {
  return extent.begin() >= allocation.base &&
         extent.begin() + extent.size <= allocation.base + allocation.size;
}

}  // namespace

ResidenceCheck::ResidenceCheck(int device) : device_(device) {
  if (device != kCpuDevice) return;
  // The reference is never dropped, which keeps the function valid.
  if (void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
    get_attributes_ = dlsym(driver, "cuPointerGetAttributes");
  }
}

void ResidenceCheck::Check(std::span<const Extent> extents, bool captured) const {
  if (device_ != kCpuDevice) {
    CheckOnGpu(extents, captured);
  } else if (get_attributes_ != nullptr) {
    for (const Extent& extent : std::views::reverse(extents)) CheckOnCpu(extent);
  }
}

void ResidenceCheck::CheckOnCpu(const Extent& extent) const {
  unsigned type = 0;
  unsigned managed = 0;
  std::array attributes = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED};
  std::array<void*, 2> values = {&type, &managed};
  // A driver that is not initialised refuses, and then there is no device memory.
  const CUresult status = reinterpret_cast<decltype(&cuPointerGetAttributes)>(get_attributes_)(
      attributes.size(), attributes.data(), values.data(), extent.begin());
  if (status == CUDA_SUCCESS && type == CU_MEMORYTYPE_DEVICE && managed == 0) {
    Refuse(extent, "is device memory, but the communicator is on the CPU");
  }
}

void ResidenceCheck::CheckOnGpu(std::span<const Extent> extents, bool captured) const {
  std::optional<device::Allocation> allocation;
  for (const Extent& extent : std::views::reverse(extents)) {
    // Frameworks cut many tensors from one allocation, so one query often serves a whole call.
    if (allocation && Holds(*allocation, extent)) continue;
    allocation = device::FindAllocation(extent.data);
    if (!allocation) {
      // What cudaMallocAsync returns during a capture is only mapped when the graph runs.
      if (captured && !CpuCanRead(extent.data)) continue;
      Refuse(extent, "is host memory or not allocated, but the communicator is on CUDA device " +
                         std::to_string(device_));
    }
    if (!allocation->managed && allocation->device != device_) {
      Refuse(extent, "is on CUDA device " + std::to_string(allocation->device) +
                         ", but the communicator is on device " + std::to_string(device_));
    }
    // A buffer from cuMemMap or a pool may rightly span several of the driver's allocations.
    if ((allocation->legacy_ipc || allocation->managed) && !Holds(*allocation, extent)) {
      Refuse(extent, "needs " + std::to_string(extent.size) +
                         " bytes, but its allocation ends after " +
                         std::to_string(allocation->base + allocation->size - extent.begin()));
    }
  }
}

}  // namespace allfold
