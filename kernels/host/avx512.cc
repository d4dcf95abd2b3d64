#include "kernels/host/loops.h"

#ifdef __x86_64__

#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl")
#endif

#include "kernels/host/vector_reduce.h"
#include "kernels/host/vector_rms_norm.h"

namespace allfold::host {
namespace {

struct Avx512 {
  static constexpr size_t kBytes = 64;
  using Words = Vector<uint32_t, kBytes>;
  using Floats = Vector<float, kBytes>;

  // The masked forms, because GCC 12 warns of an uninitialised value inside the plain ones.
  static constexpr __mmask16 kAll = 0xffff;

  template <int kHalf>
  static Floats Widen(Words words) {
    return _mm512_maskz_cvtph_ps(
        kAll, _mm512_maskz_extracti64x4_epi64(0xf, reinterpret_cast<__m512i>(words), kHalf));
  }

  static Words Narrow(Floats low, Floats high) {
    return reinterpret_cast<Words>(__builtin_shufflevector(
        _mm512_maskz_cvtps_ph(kAll, low, _MM_FROUND_TO_NEAREST_INT),
        _mm512_maskz_cvtps_ph(kAll, high, _MM_FROUND_TO_NEAREST_INT), 0, 1, 2, 3, 4, 5, 6, 7));
  }
};

}  // namespace

const Loops kAvx512Loops = {VectorReduce<Avx512>::Run, VectorRmsNorm<Avx512>::Run};

}  // namespace allfold::host

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif  // __x86_64__
