#include "kernels/cuda/chunked.h"
#include "kernels/cuda/entry.cuh"
#include "kernels/cuda/select.h"

namespace allfold::gpu {

const void* ChunkedKernel(const Variant& variant) {
  return SelectAllReduce<Entry, Chunked>(variant);
}

}  // namespace allfold::gpu
