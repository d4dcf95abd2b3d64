#include "core/backends/cuda/imports.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <mutex>
#include <string>

#include "core/base/log.h"
#include "core/bootstrap/share.h"

namespace allfold::cuda {
namespace {

// Lets the current device reach memory that cudaMalloc gave another thread of this process.
void EnableAccessTo(uint64_t address, int own_device) {
  const auto allocation = device::FindAllocation(std::bit_cast<const void*>(address));
  if (!allocation) throw Error(ErrorCode::kUnsupported, "it has been freed");
  if (allocation->device == own_device) return;
  const cudaError_t result = cudaDeviceEnablePeerAccess(allocation->device, 0);
  if (result != cudaErrorPeerAccessAlreadyEnabled) device::Check(result, "enabling peer access");
}

std::shared_ptr<void> OpenIpcHandle(const cudaIpcMemHandle_t& handle) {
  // Ranks that share a context open the same handle, and at the same moment one of them can fail.
  static std::mutex opening;
  const std::scoped_lock lock(opening);
  void* address = nullptr;
  device::Check(cudaIpcOpenMemHandle(&address, handle, cudaIpcMemLazyEnablePeerAccess),
                "opening its IPC handle");
  return device::Owned<void, cudaIpcCloseMemHandle>(address);
}

// One offer, on its way into this rank's addresses.
struct Arrival {
  int owner;
  const Offer* offer;
  uint64_t address = 0;
  std::shared_ptr<void> mapping{};
  Alias* alias = nullptr;
  bool failed = false;
};

class Importer {
 public:
  Importer(const BackendContext& context, int device, const char* topic)
      : context_(context), channel_(context.channel), device_(device), topic_(topic) {}

  void Begin(Arrival& arrival) const {
    const Offer& offer = *arrival.offer;
    const std::vector<Placement>& ranks = context_.topology.ranks;
    Attempt(arrival, [&] {
      if (offer.mappings != 0) {
        const auto alias = std::make_shared<Alias>(device_, offer.bytes);
        arrival.mapping = alias;
        arrival.alias = alias.get();
        arrival.address = alias->base();
      } else if (ranks[arrival.owner].process == ranks[channel_.rank()].process) {
        EnableAccessTo(offer.base, device_);
        arrival.address = offer.base;
      } else {
        arrival.mapping = OpenIpcHandle(offer.handle);
        arrival.address = reinterpret_cast<uintptr_t>(arrival.mapping.get());
      }
    });
  }

  // Hands over one mapping from each rank that has an arrival in `by_rank`, so that few descriptors
  // are open however large a buffer is. Collective.
  void Pass(std::span<Arrival* const> by_rank, const Pages::Mapping* own) const {
    const int rank = channel_.rank();
    bootstrap::Descriptor descriptor;
    Passport passport;
    if (own != nullptr) {
      Attempt(*by_rank[rank], [&] {
        by_rank[rank]->alias->Append(own->handle, own->bytes);
        passport = Export(*own, descriptor);
      });
    }
    const std::vector<Passport> passports = channel_.AllGatherValue(topic_, passport);
    std::vector<bootstrap::Descriptor> descriptors(channel_.size());
    try {
      descriptors = bootstrap::ShareDescriptors(channel_, descriptor.get());
    } catch (const Error& error) {
      context_.health.Check();
      Log(context_.settings, rank, LogLevel::kInfo, error.what());
    }
    for (int owner = 0; owner < channel_.size(); ++owner) {
      if (owner == rank || by_rank[owner] == nullptr) continue;
      Arrival& arrival = *by_rank[owner];
      arrival.failed |= passports[owner].bytes == 0;
      Attempt(arrival, [&] {
        arrival.alias->Append(Import(passports[owner], descriptors[owner]), passports[owner].bytes);
      });
    }
  }

 private:
  template <typename Step>
  void Attempt(Arrival& arrival, const Step& step) const {
    if (arrival.failed) return;
    try {
      step();
    } catch (const Error& error) {
      arrival.failed = true;
      Log(context_.settings, channel_.rank(), LogLevel::kInfo,
          "a buffer of rank " + std::to_string(arrival.owner) + " stays staged: " + error.what());
    }
  }

  const BackendContext& context_;
  bootstrap::Channel& channel_;
  int device_;
  const char* topic_;
};

}  // namespace

std::vector<uint64_t> ImportOffers(const BackendContext& context, Resources& resources,
                                   const char* topic, std::span<const std::vector<Offer>> offers,
                                   std::span<const Pages::Mapping* const> own) {
  const Importer importer(context, resources.device, topic);
  const int size = context.channel.size();
  std::vector<Arrival> arrivals;
  for (int owner = 0; owner < size; ++owner) {
    for (const Offer& offer : offers[owner]) {
      importer.Begin(arrivals.emplace_back(Arrival{owner, &offer}));
    }
  }

  // Pass p has the pth mapping of each rank.
  std::vector<std::vector<Arrival*>> passes;
  std::vector<size_t> counts(size);
  for (Arrival& arrival : arrivals) {
    for (uint64_t mapping = 0; mapping < arrival.offer->mappings; ++mapping) {
      const size_t pass = counts[arrival.owner]++;
      if (pass == passes.size()) passes.emplace_back(size);
      passes[pass][arrival.owner] = &arrival;
    }
  }
  for (size_t pass = 0; pass < passes.size(); ++pass) {
    importer.Pass(passes[pass], pass < own.size() ? own[pass] : nullptr);
  }

  std::vector<uint64_t> addresses;
  for (const Arrival& arrival : arrivals) {
    addresses.push_back(arrival.failed ? 0 : arrival.address);
    if (!arrival.failed) resources.imports[{arrival.owner, arrival.offer->key}] = arrival.mapping;
  }
  return addresses;
}

}  // namespace allfold::cuda
