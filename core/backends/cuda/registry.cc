#include "core/backends/cuda/registry.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>
#include <utility>

#include "core/base/log.h"

namespace allfold::cuda {
namespace {

constexpr const char* kEndScope = "the end of a capture scope";
constexpr std::string_view kCancelled = "x";  // No list of offers has this size.

template <typename T>
std::string_view AsBytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

template <typename T>
std::vector<T> FromBytes(const std::string& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  if (!values.empty()) std::memcpy(values.data(), bytes.data(), values.size() * sizeof(T));
  return values;
}

// Lets the current device reach memory that cudaMalloc gave another thread of this process.
bool EnableAccessTo(uint64_t address, int own_device) {
  const auto allocation = device::FindAllocation(std::bit_cast<const void*>(address));
  if (!allocation) return false;
  if (allocation->device == own_device) return true;
  const cudaError_t result = cudaDeviceEnablePeerAccess(allocation->device, 0);
  return result == cudaSuccess || result == cudaErrorPeerAccessAlreadyEnabled;
}

}  // namespace

Registry::Registry(const BackendContext& context, Resources& resources, std::function<void()> drain)
    : context_(context), resources_(resources), drain_(std::move(drain)) {
  const int size = context.settings.testing.max_regions.value_or(gpu::kMaxRegions);
  for (int index = std::min(size, gpu::kMaxRegions); index-- > 0;) free_indices_.push_back(index);
}

gpu::RegionRef Registry::Locate(const void* data, bool captured) {
  const bool record = captured && in_scope_;
  if (!record && entries_.empty()) return {};
  const auto allocation = device::FindAllocation(data);
  if (!allocation || (!record && !entries_.contains(allocation->id))) return {};
  Entry* const entry = FindOrAdd(*allocation);
  if (entry == nullptr) return {};
  entry->in_open_scope |= record;
  return {allocation->id, reinterpret_cast<uintptr_t>(data) - entry->base, entry->index};
}

Registry::Entry* Registry::FindOrAdd(const device::Allocation& allocation) {
  if (const auto found = entries_.find(allocation.id); found != entries_.end()) {
    return &found->second;
  }
  if (context_.host_memory || !allocation.legacy_ipc || free_indices_.empty()) return nullptr;
  Entry& entry = entries_[allocation.id] = {.index = free_indices_.back(), .base = allocation.base};
  free_indices_.pop_back();
  return &entry;
}

void Registry::EndScope() {
  // The scope closes whatever happens, and it keeps nothing unless every rank ended it.
  try {
    LeaveScope(Share(kEndScope));
  } catch (...) {
    LeaveScope(false);
    throw;
  }
}

void Registry::CancelScope() {
  LeaveScope(false);
  context_.channel.Contribute(kEndScope, kCancelled);
}

void Registry::LeaveScope(bool keep) {
  in_scope_ = false;
  for (auto position = entries_.begin(); position != entries_.end();) {
    Entry& entry = position->second;
    entry.in_ended_scope |= std::exchange(entry.in_open_scope, false) && keep;
    if (entry.offered || entry.registrations != 0) {
      ++position;
    } else {
      free_indices_.push_back(entry.index);
      position = entries_.erase(position);
    }
  }
}

void Registry::ClearScopes() {
  for (auto& [key, entry] : entries_) entry.in_ended_scope = false;
  Withdraw("clearing captures");
}

void Registry::Register(const void* data, size_t /*size*/) {
  const auto allocation = device::FindAllocation(data);
  Entry* const entry = allocation ? FindOrAdd(*allocation) : nullptr;
  if (allocation && entry != nullptr) {
    ++entry->registrations;
    registered_.emplace(data, allocation->id);
  }
  Share("registering a buffer");
}

void Registry::Unregister(const void* data) {
  if (const auto found = registered_.find(data); found != registered_.end()) {
    --entries_.at(found->second).registrations;
    registered_.erase(found);
  }
  Withdraw("unregistering a buffer");
}

bool Registry::Share(const char* topic) {
  bootstrap::Channel& channel = context_.channel;
  const int rank = channel.rank();
  std::vector<Offer> offers;
  for (const auto& [key, entry] : entries_) {
    if (entry.offered) continue;
    // It may have been freed since it was recorded.
    void* const base = std::bit_cast<void*>(entry.base);
    const auto allocation = device::FindAllocation(base);
    Offer offer = {key, entry.base, {}};
    if (allocation && allocation->id == key &&
        cudaIpcGetMemHandle(&offer.handle, base) == cudaSuccess) {
      offers.push_back(offer);
    }
  }
  const std::vector<std::string> offered = channel.AllGather(topic, AsBytes(offers));
  if (std::ranges::find(offered, kCancelled) != offered.end()) return false;

  // Every rank answers with its own address for each offer of each rank, or 0.
  std::vector<uint64_t> addresses;
  size_t own_first = 0;
  for (int owner = 0; owner < channel.size(); ++owner) {
    if (owner == rank) own_first = addresses.size();
    for (const Offer& offer : FromBytes<Offer>(offered[owner])) {
      addresses.push_back(Import(owner, offer));
    }
  }
  std::vector<std::vector<uint64_t>> answers;
  for (const std::string& bytes : channel.AllGather(topic, AsBytes(addresses))) {
    answers.push_back(FromBytes<uint64_t>(bytes));
  }

  for (size_t i = 0; i < offers.size(); ++i) {
    Entry& entry = entries_.at(offers[i].key);
    entry.offered = true;
    gpu::Region region{};
    for (int peer = 0; peer < channel.size(); ++peer) {
      region.addresses[peer] = answers[peer].at(own_first + i);
    }
    if (std::count(region.addresses, region.addresses + channel.size(), 0) != 0) {
      Log(context_.settings, rank, LogLevel::kInfo, "a peer cannot map a buffer; it stays staged");
      continue;
    }
    WriteRegion(entry.index, region, sizeof(region));  // The addresses are there before the key.
    WriteKey(entry.index, offers[i].key);
  }
  return true;
}

uint64_t Registry::Import(int peer, const Offer& offer) {
  const std::vector<Placement>& ranks = context_.topology.ranks;
  if (ranks[peer].process == ranks[context_.channel.rank()].process) {
    return EnableAccessTo(offer.base, resources_.device) ? offer.base : 0;
  }
  // Ranks that share a context open the same handle, and at the same moment one of them can fail.
  static std::mutex opening;
  const std::scoped_lock lock(opening);
  void* address = nullptr;
  if (cudaIpcOpenMemHandle(&address, offer.handle, cudaIpcMemLazyEnablePeerAccess) != cudaSuccess) {
    return 0;
  }
  resources_.imports[{peer, offer.key}].reset(address);
  return reinterpret_cast<uintptr_t>(address);
}

void Registry::Withdraw(const char* topic) {
  drain_();
  std::vector<uint64_t> keys;
  for (const auto& [key, entry] : entries_) {
    if (entry.in_open_scope || entry.in_ended_scope || entry.registrations != 0) continue;
    WriteKey(entry.index, 0);
    free_indices_.push_back(entry.index);
    keys.push_back(key);
  }
  for (const uint64_t key : keys) entries_.erase(key);
  drain_();  // A replay may have read an entry just before it was cleared.

  bootstrap::Channel& channel = context_.channel;
  const std::vector<std::string> withdrawn = channel.AllGather(topic, AsBytes(keys));
  for (int owner = 0; owner < channel.size(); ++owner) {
    for (const uint64_t key : FromBytes<uint64_t>(withdrawn[owner])) {
      resources_.imports.erase({owner, key});
    }
  }
  channel.Barrier(topic);  // An owner may free its memory as soon as this returns.
}

void Registry::Reset() {
  for (const auto& [key, entry] : entries_) {
    WriteKey(entry.index, 0);
    free_indices_.push_back(entry.index);
  }
  entries_.clear();
  registered_.clear();
  resources_.imports.clear();
  in_scope_ = false;
}

void Registry::WriteKey(uint32_t index, uint64_t key) const {
  static_assert(offsetof(gpu::Region, key) == 0);
  WriteRegion(index, {key, {}}, sizeof(key));
}

void Registry::WriteRegion(uint32_t index, const gpu::Region& region, size_t bytes) const {
  const StateBlock& state = *resources_.state;
  state.host->region = region;
  device::Check(cudaMemcpyAsync(&state.device->regions[index], &state.host->region, bytes,
                                cudaMemcpyHostToDevice, resources_.stream.get()),
                "updating the registrations");
  resources_.Finish("updating the registrations");
}

uint64_t Registry::DirectCalls() {
  const device::Scope scope(resources_.device);
  uint64_t calls = 0;
  device::Check(cudaMemcpyAsync(&calls, &resources_.state->device->progress.direct_calls,
                                sizeof(calls), cudaMemcpyDeviceToHost, resources_.stream.get()),
                "counting direct calls");
  resources_.Finish("counting direct calls");
  return calls;
}

}  // namespace allfold::cuda
