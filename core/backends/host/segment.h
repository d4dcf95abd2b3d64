// Memory that all ranks of a machine map. It has no name, so it goes with its last user.
//
// Everything here is collective. An error is thrown on every rank alike, and leaves the channel
// healthy.
#ifndef ALLFOLD_CORE_BACKENDS_HOST_SEGMENT_H_
#define ALLFOLD_CORE_BACKENDS_HOST_SEGMENT_H_

#include <cstddef>
#include <memory>

#include "core/backends/host/exchange.h"
#include "core/bootstrap/channel.h"
#include "core/bootstrap/descriptor.h"

namespace allfold::host {

// An empty memfd. Invalid on every rank if any could not get it.
bootstrap::Descriptor OpenAnonymousFile(bootstrap::Channel& channel);

// An empty file in /dev/shm, unlinked before this returns. Throws kUnsupported if any rank cannot
// open it.
bootstrap::Descriptor OpenNamedFile(bootstrap::Channel& channel);

struct Unmap {
  void operator()(std::byte* memory) const;
  size_t bytes = 0;
};
using Segment = std::unique_ptr<std::byte, Unmap>;

// Grows one of those files to `layout` and maps it. Each rank allocates its own slots, which puts
// them on its NUMA node and makes a lack of memory an error here, not a SIGBUS later.
Segment MapSegment(bootstrap::Channel& channel, const bootstrap::Descriptor& file,
                   const Layout& layout);

}  // namespace allfold::host

#endif  // ALLFOLD_CORE_BACKENDS_HOST_SEGMENT_H_
