// The driver functions that the runtime has no counterpart of. libcuda is never linked.
#ifndef ALLFOLD_CORE_BACKENDS_CUDA_DRIVER_H_
#define ALLFOLD_CORE_BACKENDS_CUDA_DRIVER_H_

#include <cuda.h>

#include "core/device/runtime.h"

// Calls a driver function, which each place of use looks up once.
#define ALLFOLD_DRIVER(name)                                                           \
  ([] {                                                                                \
    static const auto kFunction =                                                      \
        reinterpret_cast<decltype(&(name))>(::allfold::device::DriverFunction(#name)); \
    return kFunction;                                                                  \
  }())

namespace allfold::cuda {

// The driver's and the runtime's errors have the same numbers.
inline void Check(CUresult result, const char* doing) {
  device::Check(static_cast<cudaError_t>(result), doing);
}

}  // namespace allfold::cuda

#endif  // ALLFOLD_CORE_BACKENDS_CUDA_DRIVER_H_
