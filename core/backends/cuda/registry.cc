#include "core/backends/cuda/registry.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <ranges>
#include <utility>

#include "core/backends/cuda/imports.h"
#include "core/base/log.h"
#include "core/device/runtime.h"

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

// The check for remapping takes about as long as staging this much, over all ranks.
constexpr uint64_t kMinCheckedBytes = uint64_t{16} << 20;

bool HasIpcHandle(const void* data) {
  const auto allocation = device::FindAllocation(data);
  return allocation && allocation->legacy_ipc;
}

// Leaves out of the input what lies in the mappings that the output's probes vouch for.
void SkipProbedPages(const Pages& pages, gpu::RemapCheck& check) {
  const uint64_t begin = pages.MappingAt(check.probed.address).base;
  const Pages::Mapping& last = pages.MappingAt(check.probed.address + check.probed.bytes - 1);
  gpu::RemapCheck::Range& input = check.compared;
  if (input.address < begin) {
    input.bytes = std::min(input.bytes, begin - input.address);
  } else if (input.address < last.base + last.bytes) {
    const uint64_t skipped = std::min(input.bytes, last.base + last.bytes - input.address);
    input.address += skipped;
    input.region.offset += skipped;
    input.bytes -= skipped;
  }
}

}  // namespace

Registry::Registry(const BackendContext& context, Resources& resources, Drain drain)
    : context_(context), resources_(resources), drain_(std::move(drain)) {
  const int size = context.settings.testing.max_regions.value_or(gpu::kMaxRegions);
  for (int index = std::min(size, gpu::kMaxRegions); index-- > 0;) free_indices_.push_back(index);
}

std::optional<gpu::RemapCheck> Registry::Locate(const void* input, const void* output,
                                                uint64_t bytes, bool captured, gpu::Args& args) {
  const bool record = captured && in_scope_;
  if (!record && entries_.empty()) return std::nullopt;
  const bool takes_pages = !captured || bytes * args.world >= kMinCheckedBytes ||
                           context_.settings.algorithm == Algorithm::kChunked;
  const auto locate = [&](const void* data, gpu::RegionRef& region) -> const Entry* {
    const bool adds = record && (takes_pages || HasIpcHandle(data));
    Entry* const entry = adds ? FindOrAdd(data, bytes) : Find(data, bytes, /*to_keep=*/false);
    if (entry == nullptr || (entry->MayBeRemapped() && !takes_pages)) return nullptr;
    entry->in_open_scope |= record;
    region = {entry->key, reinterpret_cast<uintptr_t>(data) - entry->base, entry->index};
    return entry;
  };
  const Entry* const from = locate(input, args.input_region);
  args.output_region = output == input ? args.input_region : gpu::RegionRef{};
  const Entry* const to = output == input ? from : locate(output, args.output_region);
  if (!captured || from == nullptr || to == nullptr) return std::nullopt;

  const auto range = [&](const Entry& entry, const gpu::RegionRef& region) {
    return gpu::RemapCheck::Range{region, entry.base + region.offset,
                                  entry.MayBeRemapped() ? bytes : 0};
  };
  gpu::RemapCheck check = {range(*from, args.input_region), range(*to, args.output_region), 0};
  // Such a call is staged anyway.
  if ((check.compared.address | check.probed.address) % sizeof(gpu::Vec) != 0) return std::nullopt;
  if (check.probed.bytes != 0) {
    uint64_t bits = uint64_t{1} << 30;
    for (const Pages::Mapping& mapping : to->pages->mappings()) bits |= mapping.base;
    check.probe_stride = uint64_t{1} << std::countr_zero(bits);
    // Both entries had the same pages there just now.
    SkipProbedPages(*to->pages, check);
  }
  if (check.compared.bytes == 0 && check.probed.bytes == 0) return std::nullopt;
  return check;
}

Registry::Entry* Registry::Find(const void* data, size_t size, bool to_keep) {
  const auto allocation = device::FindAllocation(data);
  if (!allocation) return nullptr;
  if (allocation->legacy_ipc) {
    const auto found = entries_.find(allocation->id);
    return found == entries_.end() ? nullptr : &found->second;
  }
  for (auto& [key, entry] : entries_) {
    if (!entry.pages || !entry.pages->Back(reinterpret_cast<uintptr_t>(data), size)) continue;
    if (!to_keep || !entry.IsStale()) return &entry;
  }
  return nullptr;
}

Registry::Entry* Registry::FindOrAdd(const void* data, size_t size) {
  if (context_.host_memory) return Refuse("the ranks exchange their data through host memory");
  if (Entry* const entry = Find(data, size, /*to_keep=*/true)) return entry;
  const auto allocation = device::FindAllocation(data);
  if (!allocation) return Refuse("it is mapped only while its graph runs");
  if (free_indices_.empty()) return Refuse("the table of registered allocations is full");
  Entry entry = {.key = allocation->id, .index = free_indices_.back(), .base = allocation->base};
  if (!allocation->legacy_ipc) {
    try {
      entry.base = entry.pages.emplace(reinterpret_cast<uintptr_t>(data), size).begin();
    } catch (const Error& error) {
      return Refuse(error.what());
    }
    entry.key = next_pages_key_++;
  }
  free_indices_.pop_back();
  const uint64_t key = entry.key;
  return &entries_.emplace(key, std::move(entry)).first->second;
}

Registry::Entry* Registry::Refuse(const std::string& reason) {
  if (refusals_.insert(reason).second) {
    Log(context_.settings, context_.channel.rank(), LogLevel::kInfo,
        "a buffer stays staged: " + reason);
  }
  return nullptr;
}

void Registry::EndScope() {
  // The scope closes whatever happens, and it keeps nothing unless every rank ended it.
  bool ended = false;
  try {
    ended = Share(kEndScope);
  } catch (...) {
    LeaveScope(false);
    throw;
  }
  LeaveScope(ended);
  if (ended) Reclaim();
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

void Registry::Register(const void* data, size_t size) {
  if (Entry* const entry = FindOrAdd(data, size)) {
    ++entry->registrations;
    registered_.emplace(data, entry->key);
  }
  Share("registering a buffer");
  Reclaim();
}

void Registry::Unregister(const void* data) {
  if (const auto found = registered_.find(data); found != registered_.end()) {
    // A stale entry has gone already.
    if (const auto entry = entries_.find(found->second); entry != entries_.end()) {
      --entry->second.registrations;
    }
    registered_.erase(found);
  }
  Withdraw("unregistering a buffer");
}

void Registry::Reclaim() {
  constexpr const char* kTopic = "releasing freed buffers";
  const uint8_t stale = std::ranges::any_of(entries_ | std::views::values, &Entry::IsStale) ? 1 : 0;
  if (std::ranges::max(context_.channel.AllGatherValue(kTopic, stale)) == 0) return;
  // A kernel may be waiting for a call that a peer makes only after this step.
  const uint8_t idle = drain_(std::chrono::milliseconds(250)) ? 1 : 0;
  if (std::ranges::min(context_.channel.AllGatherValue(kTopic, idle)) != 0) Withdraw(kTopic);
}

std::shared_ptr<void> Registry::Allocate(size_t size) {
  std::shared_ptr<void> memory = AllocateExportable(resources_.device, size);
  symmetric_.push_back({memory, size});
  return memory;
}

void Registry::ShareAllocated() {
  has_allocated_ = true;
  std::erase_if(symmetric_, [](const Symmetric& buffer) { return buffer.memory.expired(); });
  // If another thread frees one meanwhile, its wait for the device comes after the peers' steps.
  std::vector<std::shared_ptr<void>> held;
  for (const Symmetric& buffer : symmetric_) {
    if (!held.emplace_back(buffer.memory.lock())) continue;
    Entry* const entry = FindOrAdd(held.back().get(), buffer.size);
    if (entry != nullptr && !std::exchange(entry->symmetric, true)) ++entry->registrations;
  }
  Share("sharing a symmetric buffer");
}

void Registry::Restore() {
  if (has_allocated_) ShareAllocated();
}

bool Registry::Share(const char* topic) {
  bootstrap::Channel& channel = context_.channel;
  std::vector<Offer> offers;
  std::vector<const Pages::Mapping*> mappings;
  for (const auto& [key, entry] : entries_) {
    // It may have been freed since it was recorded.
    if (entry.IsStale()) continue;
    // A replay may have cleared the key while other pages stood in for these.
    if (entry.published && entry.MayBeRemapped()) WriteKey(entry.index, key);
    if (entry.offered) continue;
    Offer offer = {key, entry.base, 0, 0, {}};
    if (entry.pages) {
      offer.bytes = entry.pages->end() - entry.base;
      offer.mappings = entry.pages->mappings().size();
      for (const Pages::Mapping& mapping : entry.pages->mappings()) mappings.push_back(&mapping);
    } else {
      void* const base = std::bit_cast<void*>(entry.base);
      const auto allocation = device::FindAllocation(base);
      if (!allocation || allocation->id != key) continue;
      if (cudaIpcGetMemHandle(&offer.handle, base) != cudaSuccess) {
        Refuse(std::string("it has no IPC handle: ") + cudaGetErrorString(cudaGetLastError()));
        continue;
      }
    }
    offers.push_back(offer);
  }
  refusals_.clear();
  std::vector<std::vector<Offer>> offered;
  size_t own_first = 0;
  for (const std::string& bytes : channel.AllGather(topic, AsBytes(offers))) {
    if (bytes == kCancelled) return false;
    offered.push_back(FromBytes<Offer>(bytes));
    if (std::ssize(offered) <= channel.rank()) own_first += offered.back().size();
  }

  // Every rank answers with its own address for each offer of each rank, or 0.
  const std::vector<uint64_t> addresses =
      ImportOffers(context_, resources_, topic, offered, mappings);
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
      Refuse("a rank cannot map it");
      continue;
    }
    WriteRegion(entry.index, region, sizeof(region));  // The addresses are there before the key.
    WriteKey(entry.index, offers[i].key);
    entry.published = true;
  }
  return true;
}

void Registry::Withdraw(const char* topic) {
  drain_(std::nullopt);
  std::vector<uint64_t> keys;
  for (const auto& [key, entry] : entries_) {
    const bool held = entry.in_open_scope || entry.in_ended_scope || entry.registrations != 0;
    if (held && !entry.IsStale()) continue;
    WriteKey(entry.index, 0);
    free_indices_.push_back(entry.index);
    keys.push_back(key);
  }
  for (const uint64_t key : keys) entries_.erase(key);
  drain_(std::nullopt);  // A replay may have read an entry just before it was cleared.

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

}  // namespace allfold::cuda
