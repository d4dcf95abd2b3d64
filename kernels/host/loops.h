// What each instruction set provides. The loops expect the default floating-point mode.
#ifndef ALLFOLD_KERNELS_HOST_LOOPS_H_
#define ALLFOLD_KERNELS_HOST_LOOPS_H_

// The vector headers take their standard headers from here. Included under a wider target, a
// standard function could be compiled for it and then be shared with portable code by the linker.
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/host/prefetch.h"
#include "kernels/norm.h"
#include "kernels/types.h"

// bazel/global_flags.bzl undoes these flags where it can.
#if __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || \
    defined(__NO_SIGNED_ZEROS__) || __FLT_EVAL_METHOD__ == 2
#error "Fast math and x87 arithmetic would change allfold's results."
#endif

namespace allfold::host {

// Two of the widest vectors.
inline constexpr size_t kBlockBytes = 128;

struct Reduction {
  const std::byte* const* sources;
  size_t source_count;
  size_t bytes;  // A multiple of kBlockBytes.
  std::byte* output;
  std::byte* const* copies;
  size_t copy_count;
  size_t lead;  // How far ahead the loop prefetches. The caller has done so for the start.
};

// Asks for one block. A line from another core takes longer than the processor looks ahead.
inline void Prefetch(const Reduction& reduction, size_t at) {
  PrefetchForWriting(reduction.output + at);
  PrefetchForWriting(reduction.output + at + kCacheLineBytes);
  for (size_t copy = 0; copy < reduction.copy_count; ++copy) {
    PrefetchForWriting(reduction.copies[copy] + at);
    PrefetchForWriting(reduction.copies[copy] + at + kCacheLineBytes);
  }
  if (reduction.copy_count != 0) return;
  for (size_t source = 0; source < reduction.source_count; ++source) {
    __builtin_prefetch(reduction.sources[source] + at);
    __builtin_prefetch(reduction.sources[source] + at + kCacheLineBytes);
  }
}

struct Row {
  const std::byte* values;
  size_t hidden_size;
  NormForm form;
  const std::byte* weight;
  float weight_offset;
  float epsilon;
  std::byte* output;  // May equal `values`.
  std::byte* quantized_output;
  float* scale;
};

struct Loops {
  // An integer average is left as the sum.
  void (*reduce)(DType, ReduceOp, const Reduction&);
  void (*normalize)(DType, const Row&);
};

extern const Loops kPortableLoops;
#ifdef __x86_64__
extern const Loops kAvx2Loops;
extern const Loops kAvx512Loops;
#elif defined(__aarch64__)
extern const Loops kNeonLoops;
#endif

}  // namespace allfold::host

#endif  // ALLFOLD_KERNELS_HOST_LOOPS_H_
