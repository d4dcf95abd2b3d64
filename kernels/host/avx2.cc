#include "kernels/host/loops.h"

#ifdef __x86_64__

#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#include "kernels/host/vector_reduce.h"
#include "kernels/host/vector_rms_norm.h"

namespace allfold::host {
namespace {

struct Avx2 {
  static constexpr size_t kBytes = 32;
  using Words = Vector<uint32_t, kBytes>;
  using Floats = Vector<float, kBytes>;

  template <int kHalf>
  static Floats Widen(Words words) {
    return _mm256_cvtph_ps(_mm256_extracti128_si256(reinterpret_cast<__m256i>(words), kHalf));
  }

  static Words Narrow(Floats low, Floats high) {
    return reinterpret_cast<Words>(
        _mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                         _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT)));
  }
};

}  // namespace

const Loops kAvx2Loops = {VectorReduce<Avx2>::Run, VectorRmsNorm<Avx2>::Run};

}  // namespace allfold::host

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif  // __x86_64__
