// Picks the compiled case of a kernel. Entry<K>::Address() says what stands for kernel K: a
// __global__ function on the GPU, and a plain one in the simulator.
#ifndef ALLFOLD_KERNELS_CUDA_SELECT_H_
#define ALLFOLD_KERNELS_CUDA_SELECT_H_

#include "kernels/cuda/case.h"
#include "kernels/cuda/plan.h"

namespace allfold::gpu {

// Calls pick(format) for the three types that have kernels of their own, else other().
template <typename Pick, typename Other>
auto ByFormat(DType dtype, Pick pick, Other other) {
  if (dtype == DType::kFloat16) return pick(Float16{});
  if (dtype == DType::kBfloat16) return pick(Bfloat16{});
  if (dtype == DType::kFloat32) return pick(Float32{});
  return other();
}

template <template <typename> class Entry, template <typename> class Body, typename Format,
          int kWorld>
auto ByLength(const Variant& variant) {
  using Looping = Body<FastSum<Format, kWorld, false>>;
  if constexpr (!requires { Looping::kAlwaysLoops; }) {
    if (variant.once) return Entry<Body<FastSum<Format, kWorld, true>>>::Address();
  }
  return Entry<Looping>::Address();
}

template <template <typename> class Entry, template <typename> class Body, typename Format,
          typename Otherwise>
auto ByWorld(const Variant& variant) {
  if (variant.whole_sum && variant.world == 2) return ByLength<Entry, Body, Format, 2>(variant);
  if (variant.whole_sum && variant.world == 4) return ByLength<Entry, Body, Format, 4>(variant);
  if (variant.whole_sum && variant.world == 8) return ByLength<Entry, Body, Format, 8>(variant);
  return Entry<Body<Otherwise>>::Address();
}

template <template <typename> class Entry, template <typename> class Body>
auto SelectAllReduce(const Variant& variant) {
  return ByFormat(
      variant.dtype,
      [&](auto format) { return ByWorld<Entry, Body, decltype(format), General>(variant); },
      [] { return Entry<Body<General>>::Address(); });
}

// Null for a type that the norm does not take.
template <template <typename> class Entry, template <typename> class Body>
auto SelectRmsNorm(const Variant& variant) {
  const auto pick = [&](auto format) {
    return ByWorld<Entry, Body, decltype(format), GeneralSum<decltype(format)>>(variant);
  };
  return ByFormat(variant.dtype, pick, [] { return decltype(pick(Float32{})){}; });
}

template <template <typename> class Entry, template <typename> class Body>
auto SelectOverWorlds(const Variant& variant) {
  const auto pick = [&](auto format) {
    const bool fast = variant.world == 2 || variant.world == 4 || variant.world == 8;
    return variant.whole_sum && fast ? Entry<Body<WholeSum<decltype(format)>>>::Address()
                                     : Entry<Body<GeneralSum<decltype(format)>>>::Address();
  };
  return ByFormat(variant.dtype, pick, [] { return decltype(pick(Float32{})){}; });
}

template <template <typename> class Entry, template <typename> class Body>
auto SelectLocalNorm(const Variant& variant) {
  const auto pick = [&](auto format) {
    // It does not read the case's world size.
    return variant.whole_sum ? ByLength<Entry, Body, decltype(format), 2>(variant)
                             : Entry<Body<GeneralSum<decltype(format)>>>::Address();
  };
  return ByFormat(variant.dtype, pick, [] { return decltype(pick(Float32{})){}; });
}

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_SELECT_H_
