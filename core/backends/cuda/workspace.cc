#include "core/backends/cuda/workspace.h"

#include <fcntl.h>

#include <bit>

#include "core/backends/cuda/driver.h"

namespace allfold::cuda {
namespace {

CUmemLocation LocationOf(int device) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = device;
  return location;
}

CUmemAllocationProp SharedMemoryOn(int device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = LocationOf(device);
  return properties;
}

}  // namespace

size_t Workspaces::Granularity(int device) {
  const CUmemAllocationProp properties = SharedMemoryOn(device);
  size_t granularity = 0;
  Check(ALLFOLD_DRIVER(cuMemGetAllocationGranularity)(&granularity, &properties,
                                                      CU_MEM_ALLOC_GRANULARITY_MINIMUM),
        "asking how memory can be shared");
  return granularity;
}

Workspaces::Workspaces(int device, int world_size, size_t bytes)
    : device_(device), world_size_(world_size), bytes_(bytes) {
  CUdeviceptr base = 0;
  Check(ALLFOLD_DRIVER(cuMemAddressReserve)(&base, bytes_ * world_size_, 0, 0, 0),
        "reserving addresses for the workspaces");
  base_ = base;
}

Workspaces::~Workspaces() {
  try {
    UnmapAll();
    (void)ALLFOLD_DRIVER(cuMemAddressFree)(base_, bytes_ * world_size_);
  } catch (...) {  // NOLINT(bugprone-empty-catch): CUDA has shut down, and freed it all.
  }
}

char* Workspaces::Of(int rank) const { return std::bit_cast<char*>(base_ + rank * bytes_); }

bootstrap::Descriptor Workspaces::Allocate(int rank) {
  const CUmemAllocationProp properties = SharedMemoryOn(device_);
  CUmemGenericAllocationHandle handle = 0;
  Check(ALLFOLD_DRIVER(cuMemCreate)(&handle, bytes_, &properties, 0),
        "allocating the workspace (the option workspace_size sets its size)");
  int fd = -1;
  const CUresult exported = ALLFOLD_DRIVER(cuMemExportToShareableHandle)(
      &fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  bootstrap::Descriptor descriptor(fd);
  Map(rank, handle);
  Check(exported, "exporting the workspace");
  (void)fcntl(fd, F_SETFD, FD_CLOEXEC);
  return descriptor;
}

void Workspaces::Import(int rank, const bootstrap::Descriptor& descriptor) {
  CUmemGenericAllocationHandle handle = 0;
  Check(ALLFOLD_DRIVER(cuMemImportFromShareableHandle)(
            &handle, std::bit_cast<void*>(static_cast<intptr_t>(descriptor.get())),
            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
        "importing a peer's workspace");
  Map(rank, handle);
}

void Workspaces::Map(int rank, uint64_t handle) {
  const CUdeviceptr address = base_ + rank * bytes_;
  const CUresult mapped = ALLFOLD_DRIVER(cuMemMap)(address, bytes_, 0, handle, 0);
  // From here on the mapping alone keeps the memory.
  (void)ALLFOLD_DRIVER(cuMemRelease)(handle);
  Check(mapped, "mapping a workspace");
  mapped_.push_back(rank);
  const CUmemAccessDesc access = {LocationOf(device_), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  Check(ALLFOLD_DRIVER(cuMemSetAccess)(address, bytes_, &access, 1),
        "getting access to a workspace");
}

void Workspaces::UnmapAll() {
  for (const int rank : mapped_) (void)ALLFOLD_DRIVER(cuMemUnmap)(base_ + rank * bytes_, bytes_);
  mapped_.clear();
}

}  // namespace allfold::cuda
