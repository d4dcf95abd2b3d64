// The NCCL that the benchmarks compare with, loaded at run time. Ranks can share a GPU from NCCL
// 2.30.3 on.
#ifndef ALLFOLD_BENCH_GPU_NCCL_LIBRARY_H_
#define ALLFOLD_BENCH_GPU_NCCL_LIBRARY_H_

#include <algorithm>
#include <string>

#include "bench/gpu/team.h"
#include "bench/library.h"

namespace allfold::bench {

// Each function throws NCCL's message if it fails.
class NcclLibrary {
 public:
  // NCCL's unique ID has the size of ours, and its types and operators have the same numbers.
  using UniqueId = allfold_unique_id;

  // What one call is made to use.
  struct Choice {
    const char* algorithm;  // As ncclCollConfig_t names it.
    int blocks;             // Or 0, for NCCL to choose.
  };

  // Sets NCCL's environment, where the user has not. Call it before any other thread reads that.
  static void Prepare(bool shares_gpu);

  // Each of its blocks fills a multiprocessor.
  static int MostBlocks(int share) { return std::min(share / 2 * 2, 64); }

  explicit NcclLibrary(const std::string& path);

  std::string Version() const;
  bool TakesChoices() const { return all_reduce_with_ != nullptr; }  // From version 2.32.
  UniqueId NewId() const;

  // A kernel gets at most `share` blocks, and with `all_blocks` has that many ready. A share of 0
  // leaves both to NCCL.
  void* Join(const UniqueId& id, int rank, int ranks, int share, bool all_blocks) const;
  void Destroy(void* comm) const;
  void Abort(void* comm) const;

  // Calls whose buffers are both allocated and registered here take the symmetric kernels.
  // Registering is collective, and returns the window.
  DeviceMemory Allocate(size_t bytes) const;
  void* Register(void* comm, void* buffer, size_t bytes) const;
  void Deregister(void* comm, void* window) const;

  void Sum(void* comm, const void* input, size_t count, allfold_dtype dtype, cudaStream_t stream,
           void* output) const {
    Check(all_reduce_(input, output, count, dtype, ALLFOLD_OP_SUM, comm, stream));
  }

  void Sum(void* comm, const void* input, size_t count, allfold_dtype dtype, cudaStream_t stream,
           const Choice& choice, void* output) const;

 private:
  using AllReduce = int(const void*, void*, size_t, int, int, void*, cudaStream_t);
  using AllReduceWith = int(const void*, void*, size_t, int, int, void*, cudaStream_t, const void*);

  void Check(int status) const;

  Library library_;
  int version_ = 0;
  AllReduce* all_reduce_;
  AllReduceWith* all_reduce_with_ = nullptr;
};

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_GPU_NCCL_LIBRARY_H_
