// Where the ranks' symmetric buffers are, so that a call can read its peers' data in place.
#ifndef ALLFOLD_CORE_BACKENDS_HOST_WINDOWS_H_
#define ALLFOLD_CORE_BACKENDS_HOST_WINDOWS_H_

#include <cstddef>
#include <cstdint>
#include <optional>

namespace allfold::host {

class Windows {
 public:
  // Means the same on every rank.
  struct Place {
    uint64_t buffer = 0;
    uint64_t offset = 0;
  };

  virtual ~Windows() = default;

  // Nothing unless every peer can read all of these bytes of this rank.
  virtual std::optional<Place> Find(const std::byte* data, size_t bytes) const = 0;
  // Where this rank reads what `peer` found.
  virtual const std::byte* Resolve(int peer, const Place& place) const = 0;
};

}  // namespace allfold::host

#endif  // ALLFOLD_CORE_BACKENDS_HOST_WINDOWS_H_
