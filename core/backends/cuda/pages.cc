#include "core/backends/cuda/pages.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <string>

#include "core/base/error.h"
#include "core/device/runtime.h"

namespace allfold::cuda {
namespace {

// Nothing unless cuMemMap put memory at the address.
std::optional<Pages::Mapping> FindMapping(uintptr_t address) {
  CUmemGenericAllocationHandle handle = 0;
  if (ALLFOLD_DRIVER(cuMemRetainAllocationHandle)(&handle, std::bit_cast<void*>(address)) !=
      CUDA_SUCCESS) {
    return std::nullopt;
  }
  Pages::Mapping mapping = {0, 0, CU_MEM_HANDLE_TYPE_NONE, PhysicalHandle(handle)};
  // Unlike a pointer's attribute for its range, this gives one mapping and not the reservation.
  CUdeviceptr base = 0;
  if (ALLFOLD_DRIVER(cuMemGetAddressRange)(&base, &mapping.bytes, address) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  mapping.base = base;
  return mapping;
}

// PyTorch asks for a fabric handle where the machine has them, and otherwise for a descriptor.
CUmemAllocationHandleType ExportTypeOf(const PhysicalHandle& handle) {
  CUmemAllocationProp properties{};
  device::Check(ALLFOLD_DRIVER(cuMemGetAllocationPropertiesFromHandle)(&properties, handle.get()),
                "examining its pages");
  for (const auto type : {CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CU_MEM_HANDLE_TYPE_FABRIC}) {
    if ((properties.requestedHandleTypes & type) != 0) return type;
  }
  throw Error(ErrorCode::kUnsupported,
              "its pages were made with no requestedHandleTypes, so they cannot be exported");
}

}  // namespace

PhysicalHandle::~PhysicalHandle() {
  try {
    if (handle_) (void)ALLFOLD_DRIVER(cuMemRelease)(*handle_);
  } catch (...) {  // NOLINT(bugprone-empty-catch): CUDA has shut down, and freed it all.
  }
}

Pages::Pages(uintptr_t address, size_t bytes) {
  for (uintptr_t next = address; next < address + bytes; next = end()) {
    std::optional<Mapping> mapping = FindMapping(next);
    if (!mapping) {
      throw Error(ErrorCode::kUnsupported, next == address
                                               ? "it is from neither cudaMalloc nor cuMemMap"
                                               : "a part of it is not mapped");
    }
    mapping->export_type = ExportTypeOf(mapping->handle);
    mappings_.push_back(std::move(*mapping));
  }
}

const Pages::Mapping& Pages::MappingAt(uintptr_t address) const {
  return *std::prev(std::ranges::upper_bound(mappings_, address, {}, &Mapping::base));
}

bool Pages::Back(uintptr_t address, size_t bytes) const {
  if (address < begin() || address + bytes > end()) return false;
  const device::RelaxedCapture relaxed;
  for (uintptr_t next = address; next < address + bytes;) {
    const Mapping& then = MappingAt(next);
    const std::optional<Mapping> now = FindMapping(next);
    if (!now || now->handle.get() != then.handle.get() || now->base != then.base ||
        now->bytes != then.bytes) {
      return false;
    }
    next = then.base + then.bytes;
  }
  return true;
}

Passport Export(const Pages::Mapping& mapping, bootstrap::Descriptor& descriptor) {
  Passport passport = {.bytes = mapping.bytes, .type = mapping.export_type};
  const bool fabric = passport.type == CU_MEM_HANDLE_TYPE_FABRIC;
  int fd = -1;
  device::Check(ALLFOLD_DRIVER(cuMemExportToShareableHandle)(
                    fabric ? static_cast<void*>(&passport.fabric) : &fd, mapping.handle.get(),
                    passport.type, 0),
                "exporting its pages");
  descriptor = bootstrap::Descriptor(fd);
  if (!fabric) (void)fcntl(fd, F_SETFD, FD_CLOEXEC);
  return passport;
}

PhysicalHandle Import(const Passport& passport, const bootstrap::Descriptor& descriptor) {
  CUmemFabricHandle fabric = passport.fabric;
  void* shared = &fabric;
  if (passport.type != CU_MEM_HANDLE_TYPE_FABRIC) {
    if (!descriptor.valid()) throw Error(ErrorCode::kUnsupported, "its descriptor did not arrive");
    shared = std::bit_cast<void*>(static_cast<intptr_t>(descriptor.get()));
  }
  CUmemGenericAllocationHandle handle = 0;
  device::Check(ALLFOLD_DRIVER(cuMemImportFromShareableHandle)(&handle, shared, passport.type),
                "importing its pages");
  return PhysicalHandle(handle);
}

Alias::Alias(int device, size_t bytes) : device_(device), bytes_(bytes) {
  device::Check(ALLFOLD_DRIVER(cuMemAddressReserve)(&base_, bytes, 0, 0, 0),
                "reserving addresses for a buffer");
}

Alias::~Alias() {
  device::ReleaseOn(device_, [&] {
    size_t begin = 0;
    for (const size_t end : ends_) {
      (void)ALLFOLD_DRIVER(cuMemUnmap)(base_ + begin, end - begin);
      begin = end;
    }
    (void)ALLFOLD_DRIVER(cuMemAddressFree)(base_, bytes_);
  });
}

void Alias::Append(const PhysicalHandle& handle, size_t bytes) {
  const size_t offset = ends_.empty() ? 0 : ends_.back();
  device::Check(ALLFOLD_DRIVER(cuMemMap)(base_ + offset, bytes, 0, handle.get(), 0),
                "mapping a buffer");
  ends_.push_back(offset + bytes);
  const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device_},
                                  CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  device::Check(ALLFOLD_DRIVER(cuMemSetAccess)(base_ + offset, bytes, &access, 1),
                "getting access to a buffer");
}

std::shared_ptr<void> AllocateExportable(int device, size_t bytes) {
  struct Allocation {
    Allocation(int ordinal, PhysicalHandle pages, size_t size)
        : device(ordinal), handle(std::move(pages)), alias(ordinal, size) {
      alias.Append(handle, size);
    }
    Allocation(const Allocation&) = delete;
    Allocation& operator=(const Allocation&) = delete;
    ~Allocation() {
      device::ReleaseOn(device, [] { device::Check(cudaDeviceSynchronize(), "freeing a buffer"); });
    }

    int device;
    PhysicalHandle handle;
    Alias alias;
  };

  const std::string doing = "allocating " + std::to_string(bytes) + " bytes";
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  size_t unit = 0;
  device::Check(ALLFOLD_DRIVER(cuMemGetAllocationGranularity)(&unit, &properties,
                                                              CU_MEM_ALLOC_GRANULARITY_MINIMUM),
                doing.c_str());
  // The driver calls a size that no GPU could have invalid, and it could wrap here.
  if (bytes >> 46 != 0) device::Throw(cudaErrorMemoryAllocation, doing.c_str());
  const size_t size = (bytes + unit - 1) / unit * unit;
  CUmemGenericAllocationHandle handle = 0;
  device::Check(ALLFOLD_DRIVER(cuMemCreate)(&handle, size, &properties, 0), doing.c_str());
  const auto allocation = std::make_shared<Allocation>(device, PhysicalHandle(handle), size);
  return {allocation, std::bit_cast<void*>(allocation->alias.base())};
}

}  // namespace allfold::cuda
