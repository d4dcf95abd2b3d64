// Memory from the driver's virtual memory functions, as registration needs it. A buffer may span
// several physical allocations, and its owner may put others at the same addresses at any time.
#ifndef ALLFOLD_CORE_BACKENDS_CUDA_PAGES_H_
#define ALLFOLD_CORE_BACKENDS_CUDA_PAGES_H_

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "core/bootstrap/descriptor.h"

namespace allfold::cuda {

// A reference to a physical allocation. While one is held, no other allocation has its value.
class PhysicalHandle {
 public:
  explicit PhysicalHandle(CUmemGenericAllocationHandle handle) : handle_(handle) {}
  PhysicalHandle(PhysicalHandle&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  PhysicalHandle& operator=(PhysicalHandle&&) = delete;
  ~PhysicalHandle();

  CUmemGenericAllocationHandle get() const { return *handle_; }

 private:
  std::optional<CUmemGenericAllocationHandle> handle_;
};

// What another rank needs to map one physical allocation, apart from any descriptor.
struct Passport {
  uint64_t bytes = 0;  // 0 if it could not be exported.
  CUmemAllocationHandleType type = CU_MEM_HANDLE_TYPE_NONE;
  CUmemFabricHandle fabric{};
};

// The physical allocations behind a range of addresses, as they were when this was made.
class Pages {
 public:
  struct Mapping {
    uintptr_t base;
    size_t bytes;
    CUmemAllocationHandleType export_type;
    PhysicalHandle handle;
  };

  // Throws kUnsupported, with the reason, unless all of them can be exported.
  Pages(uintptr_t address, size_t bytes);

  const std::vector<Mapping>& mappings() const { return mappings_; }
  uintptr_t begin() const { return mappings_.front().base; }
  uintptr_t end() const { return mappings_.back().base + mappings_.back().bytes; }
  const Mapping& MappingAt(uintptr_t address) const;

  // Whether these are the pages that are now behind all of the range.
  bool Back(uintptr_t address, size_t bytes) const;

 private:
  std::vector<Mapping> mappings_;
};

Passport Export(const Pages::Mapping& mapping, bootstrap::Descriptor& descriptor);
PhysicalHandle Import(const Passport& passport, const bootstrap::Descriptor& descriptor);

// Addresses of our own for physical allocations, which it keeps alive.
class Alias {
 public:
  Alias(int device, size_t bytes);
  Alias(const Alias&) = delete;
  Alias& operator=(const Alias&) = delete;
  ~Alias();

  uintptr_t base() const { return base_; }

  // Maps the allocation after the previous one, for the device to read and write.
  void Append(const PhysicalHandle& handle, size_t bytes);

 private:
  int device_;
  size_t bytes_;
  CUdeviceptr base_ = 0;
  std::vector<size_t> ends_;
};

// Memory that Pages accepts. Releasing it waits for the device, as cudaFree does.
std::shared_ptr<void> AllocateExportable(int device, size_t bytes);

}  // namespace allfold::cuda

#endif  // ALLFOLD_CORE_BACKENDS_CUDA_PAGES_H_
