// Memory that all ranks of a machine map. It has no name, so it goes with its last user.
//
// What takes a channel is collective. Its error is thrown on every rank alike, and leaves the
// channel healthy.
#ifndef ALLFOLD_CORE_BACKENDS_HOST_SEGMENT_H_
#define ALLFOLD_CORE_BACKENDS_HOST_SEGMENT_H_

#include <cstddef>
#include <memory>
#include <string>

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

// Allocates and maps whole pages of that file, for one rank and `purpose`. What they hold stays.
Segment MapRange(int file, size_t offset, size_t bytes, int rank, const std::string& purpose);

// Maps the start of a peer's file.
Segment MapForReading(int file, size_t bytes);

}  // namespace allfold::host

#endif  // ALLFOLD_CORE_BACKENDS_HOST_SEGMENT_H_
