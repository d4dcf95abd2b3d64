// The symmetric buffers of CPU ranks. Each is a memfd, which the peers map for reading only, so
// whatever befalls a call, no rank's memory changes under it. The owner gives the pages back when
// it releases the buffer; the peers' mappings then hold nothing, and go at the next Reclaim.
#ifndef ALLFOLD_CORE_BACKENDS_HOST_BUFFERS_H_
#define ALLFOLD_CORE_BACKENDS_HOST_BUFFERS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "core/backends/backend.h"
#include "core/backends/host/segment.h"
#include "core/backends/host/windows.h"

namespace allfold::host {

class Buffers final : public Allocator, public Windows {
 public:
  explicit Buffers(const BackendContext& context) : context_(context) {}

  void Reclaim() override;
  std::shared_ptr<void> Allocate(size_t size) override;
  void ShareAllocated() override;

  std::optional<Place> Find(const std::byte* data, size_t bytes) const override;
  const std::byte* Resolve(int peer, const Place& place) const override;

 private:
  struct Memory;
  struct Own {
    uint64_t number;
    size_t bytes;
    std::weak_ptr<const Memory> memory;  // Once it expires, the addresses may be anything's.
  };

  BackendContext context_;
  uint64_t count_ = 0;  // Of allocations, which is the same on all ranks.
  std::weak_ptr<Memory> unshared_;
  std::map<uintptr_t, Own> own_;                       // By address. Every peer has mapped these.
  std::map<std::pair<int, uint64_t>, Segment> peers_;  // By rank and number.
};

}  // namespace allfold::host

#endif  // ALLFOLD_CORE_BACKENDS_HOST_BUFFERS_H_
