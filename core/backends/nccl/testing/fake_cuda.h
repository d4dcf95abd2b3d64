// Stands in for the CUDA calls and kernels of the NCCL back end. Device memory is host memory, and
// work runs at once, captured or not.
#ifndef ALLFOLD_CORE_BACKENDS_NCCL_TESTING_FAKE_CUDA_H_
#define ALLFOLD_CORE_BACKENDS_NCCL_TESTING_FAKE_CUDA_H_

namespace allfold::nccl::fake {

// The allocations, pinned pages, streams and events that exist.
int LiveCudaObjects();

// Destroys the graph that this thread has captured calls into.
void DestroyGraph();

}  // namespace allfold::nccl::fake

#endif  // ALLFOLD_CORE_BACKENDS_NCCL_TESTING_FAKE_CUDA_H_
