#include "core/backends/host/buffers.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string>
#include <vector>

#include "core/base/log.h"
#include "core/base/standard_descriptors.h"
#include "core/bootstrap/share.h"

namespace allfold::host {

struct Buffers::Memory {
  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() {
    if (segment) (void)madvise(segment.get(), bytes(), MADV_REMOVE);
  }

  size_t bytes() const { return segment.get_deleter().bytes; }

  bootstrap::Descriptor file;  // Until it is shared.
  Segment segment;
};

void Buffers::Reclaim() {
  std::string released;
  for (auto position = own_.begin(); position != own_.end();) {
    if (!position->second.memory.expired() || released.size() == bootstrap::kMaxContribution) {
      ++position;
      continue;
    }
    released.append(reinterpret_cast<const char*>(&position->second.number), sizeof(uint64_t));
    position = own_.erase(position);
  }
  const std::vector<std::string> all =
      context_.channel.AllGather("releasing freed buffers", released);
  for (int peer = 0; peer < std::ssize(all); ++peer) {
    for (size_t at = 0; at + sizeof(uint64_t) <= all[peer].size(); at += sizeof(uint64_t)) {
      uint64_t number = 0;
      std::memcpy(&number, all[peer].data() + at, sizeof(number));
      peers_.erase({peer, number});
    }
  }
}

std::shared_ptr<void> Buffers::Allocate(size_t size) {
  const std::string doing = "allocating " + std::to_string(size) + " bytes";
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  if (size / page >= static_cast<size_t>(sysconf(_SC_PHYS_PAGES))) throw SystemError(doing, ENOMEM);
  const auto memory = std::make_shared<Memory>();
  ReserveStandardDescriptors();
  memory->file = bootstrap::Descriptor(memfd_create("allfold", MFD_CLOEXEC));
  if (!memory->file.valid()) throw SystemError(doing, errno);
  memory->segment = MapRange(memory->file.get(), 0, (size + page - 1) / page * page,
                             context_.channel.rank(), "a symmetric buffer");
  unshared_ = memory;
  return {memory, memory->segment.get()};
}

void Buffers::ShareAllocated() {
  constexpr const char* kTopic = "sharing a symmetric buffer";
  bootstrap::Channel& channel = context_.channel;
  const uint64_t number = ++count_;
  const std::shared_ptr<Memory> own = std::exchange(unshared_, {}).lock();
  const bootstrap::Descriptor file = own ? std::move(own->file) : bootstrap::Descriptor();
  const std::vector<size_t> sizes = channel.AllGatherValue(kTopic, own ? own->bytes() : size_t{0});

  decltype(peers_) mapped;
  std::string problem;
  try {
    const std::vector<bootstrap::Descriptor> files = ShareDescriptors(channel, file.get());
    for (int peer = 0; peer < channel.size(); ++peer) {
      if (peer == channel.rank() || sizes[peer] == 0) continue;
      if (!files[peer].valid()) {
        throw Error(ErrorCode::kUnsupported,
                    "rank " + std::to_string(peer) + " is in another network namespace");
      }
      mapped[{peer, number}] = MapForReading(files[peer].get(), sizes[peer]);
    }
  } catch (const Error& error) {
    context_.health.Check();
    problem = Blame(channel.rank(), error).what();
  }
  for (const std::string& reason : channel.AllGather(kTopic, problem)) {
    if (reason.empty()) continue;
    return Log(context_.settings, channel.rank(), LogLevel::kInfo,
               "a buffer stays staged: " + reason);
  }
  peers_.merge(mapped);
  if (!own) return;
  // Another thread may have released a buffer at these addresses since the Reclaim.
  const auto base = reinterpret_cast<uintptr_t>(own->segment.get());
  own_.erase(own_.lower_bound(base), own_.lower_bound(base + own->bytes()));
  own_[base] = {number, own->bytes(), own};
}

std::optional<Windows::Place> Buffers::Find(const std::byte* data, size_t bytes) const {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const auto after = own_.upper_bound(address);
  if (after == own_.begin()) return std::nullopt;
  const auto& [base, own] = *std::prev(after);
  if (address + bytes > base + own.bytes || own.memory.expired()) return std::nullopt;
  return Place{own.number, address - base};
}

const std::byte* Buffers::Resolve(int peer, const Place& place) const {
  return peers_.at({peer, place.buffer}).get() + place.offset;
}

}  // namespace allfold::host
