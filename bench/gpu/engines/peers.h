// Adapters for the kernels in the engines' wheels. They launch the kernels themselves, because the
// wheels' launchers assume a process and a whole GPU for each rank.
#ifndef ALLFOLD_BENCH_GPU_ENGINES_PEERS_H_
#define ALLFOLD_BENCH_GPU_ENGINES_PEERS_H_

#include <cuda_bf16.h>

#include <memory>
#include <vector>

#include "bench/gpu/contender.h"

namespace allfold::bench {

std::unique_ptr<Contender> MakeSglang(Team& team);
std::unique_ptr<Contender> MakeTrtllm(Team& team);
std::unique_ptr<Contender> MakeVllm(Team& team);

// Returns function.operator()<T, ranks>() for the case's type and its 2, 4 or 8 ranks.
template <typename Function>
std::vector<Variant> Specialise(const Case& what, Function function) {
  const auto with_type = [&]<typename T>() {
    if (what.ranks == 2) return function.template operator()<T, 2>();
    if (what.ranks == 4) return function.template operator()<T, 4>();
    return function.template operator()<T, 8>();
  };
  if (what.dtype == ALLFOLD_DTYPE_FLOAT32) return with_type.template operator()<float>();
  return with_type.template operator()<__nv_bfloat16>();
}

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_GPU_ENGINES_PEERS_H_
