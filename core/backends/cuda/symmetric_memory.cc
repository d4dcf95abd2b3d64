#include "core/backends/cuda/symmetric_memory.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <string>
#include <utility>

#include "core/bootstrap/share.h"
#include "core/device/runtime.h"

namespace allfold::cuda {

using device::Check;

void Together(bootstrap::Channel& channel, const char* topic, const std::function<void()>& step,
              bool host_memory) {
  std::string problem;
  try {
    step();
  } catch (const Error& error) {
    const ErrorCode code = error.code();
    const bool no_room = host_memory && code == ErrorCode::kOutOfMemory;
    if (code != ErrorCode::kCuda && code != ErrorCode::kUnsupported && !no_room) throw;
    problem = error.what();
  }
  const std::vector<std::string> problems = channel.AllGather(topic, problem);
  for (int rank = 0; rank < channel.size(); ++rank) {
    if (problems[rank].empty()) continue;
    const char* lack = host_memory ? " cannot share host memory: " : " has no peer access: ";
    throw Error(ErrorCode::kUnsupported, "rank " + std::to_string(rank) + lack + problems[rank],
                rank);
  }
}

SymmetricMemory::SymmetricMemory(bootstrap::Channel& channel, int device, Place place, size_t bytes,
                                 std::vector<int> members)
    : device_(device),
      members_(std::move(members)),
      world_size_(channel.size()),
      rank_(channel.rank()) {
  if (!members_.empty()) {
    world_size_ = static_cast<int>(members_.size());
    rank_ = static_cast<int>(std::ranges::find(members_, rank_) - members_.begin());
  }
  properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties_.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties_.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  size_t unit = 0;
  const auto examine = [&] {
    if (place == Place::kHost) {
      int node = 0;  // Negative on a machine without NUMA.
      Check(cudaDeviceGetAttribute(&node, cudaDevAttrHostNumaId, device), "finding the GPU's node");
      properties_.location = {CU_MEM_LOCATION_TYPE_HOST_NUMA, std::max(node, 0)};
    }
    Check(ALLFOLD_DRIVER(cuMemGetAllocationGranularity)(&unit, &properties_,
                                                        CU_MEM_ALLOC_GRANULARITY_MINIMUM),
          "asking how memory can be shared");
  };
  Together(channel, "memory sharing", examine, place == Place::kHost);
  unit = std::ranges::max(channel.AllGatherValue("memory granularity", unit));
  bytes_ = std::max(bytes / unit * unit, unit);
  Check(ALLFOLD_DRIVER(cuMemAddressReserve)(&base_, bytes_ * world_size_, 0, 0, 0),
        "reserving addresses for the workspaces");
}

SymmetricMemory::~SymmetricMemory() {
  try {
    Unmap();
    (void)ALLFOLD_DRIVER(cuMemAddressFree)(base_, bytes_ * world_size_);
  } catch (...) {  // NOLINT(bugprone-empty-catch): CUDA has shut down, and freed it all.
  }
}

char* SymmetricMemory::Of(int rank) const { return std::bit_cast<char*>(base_ + rank * bytes_); }

void SymmetricMemory::Map(bootstrap::Channel& channel) {
  bootstrap::Descriptor own;
  CUmemGenericAllocationHandle handle = 0;
  const auto make_own = [&] {
    handle = Allocate();
    int fd = -1;
    const CUresult exported = ALLFOLD_DRIVER(cuMemExportToShareableHandle)(
        &fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    own = bootstrap::Descriptor(fd);
    MapOne(rank_, handle);
    Check(exported, "exporting the workspace");
    (void)fcntl(fd, F_SETFD, FD_CLOEXEC);
  };
  Together(channel, "workspace allocation", make_own, on_host());

  const std::vector<bootstrap::Descriptor> peers =
      bootstrap::ShareDescriptors(channel, own.get(), members_);
  const auto map_peers = [&] {
    for (int place = 0; place < world_size_; ++place) {
      if (place == rank_) continue;
      const int peer = members_.empty() ? place : members_[place];
      if (!peers[peer].valid()) {
        throw Error(ErrorCode::kUnsupported,
                    "rank " + std::to_string(peer) + " is in another network namespace");
      }
      Check(ALLFOLD_DRIVER(cuMemImportFromShareableHandle)(
                &handle, std::bit_cast<void*>(static_cast<intptr_t>(peers[peer].get())),
                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
            "importing a peer's workspace");
      MapOne(place, handle);
    }
  };
  Together(channel, "workspace mapping", map_peers, on_host());
}

CUmemGenericAllocationHandle SymmetricMemory::Allocate() {
  CUmemGenericAllocationHandle handle = 0;
  const auto create = [&] { return ALLFOLD_DRIVER(cuMemCreate)(&handle, bytes_, &properties_, 0); };
  CUresult created = create();
  // The GPU's own node may be full, have no memory, or be closed to this container.
  if (unsigned node = 0;
      created != CUDA_SUCCESS && on_host() && syscall(SYS_getcpu, nullptr, &node, nullptr) == 0) {
    properties_.location.id = static_cast<int>(node);
    created = create();
  }
  Check(created, on_host() ? "allocating the workspace (the option workspace_size sets its size; "
                             "Docker may need --cap-add SYS_NICE)"
                           : "allocating the workspace (the option workspace_size sets its size)");
  return handle;
}

void SymmetricMemory::MapOne(int rank, CUmemGenericAllocationHandle handle) {
  const CUdeviceptr address = base_ + rank * bytes_;
  const CUresult mapped = ALLFOLD_DRIVER(cuMemMap)(address, bytes_, 0, handle, 0);
  // From here on the mapping alone keeps the memory.
  (void)ALLFOLD_DRIVER(cuMemRelease)(handle);
  Check(mapped, "mapping a workspace");
  mapped_.push_back(rank);
  const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device_},
                                  CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  Check(ALLFOLD_DRIVER(cuMemSetAccess)(address, bytes_, &access, 1),
        "getting access to a workspace");
}

void SymmetricMemory::Unmap() {
  for (const int rank : mapped_) (void)ALLFOLD_DRIVER(cuMemUnmap)(base_ + rank * bytes_, bytes_);
  mapped_.clear();
}

}  // namespace allfold::cuda
