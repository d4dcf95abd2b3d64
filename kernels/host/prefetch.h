#ifndef ALLFOLD_KERNELS_HOST_PREFETCH_H_
#define ALLFOLD_KERNELS_HOST_PREFETCH_H_

#include <cstddef>

namespace allfold::host {

inline constexpr size_t kCacheLineBytes = 64;

// Takes the line out of the other cores' caches, which a read and a later write would do in two
// trips.
inline void PrefetchForWriting(const std::byte* line) {
#ifdef __x86_64__
  asm volatile("prefetchw %a0" : : "r"(line));  // The builtin needs a compiler flag for this.
#else
  __builtin_prefetch(line, 1);
#endif
}

}  // namespace allfold::host

#endif  // ALLFOLD_KERNELS_HOST_PREFETCH_H_
