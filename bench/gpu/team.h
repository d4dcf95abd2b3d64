// The ranks of a GPU benchmark: a thread, a stream and buffers for each.
#ifndef ALLFOLD_BENCH_GPU_TEAM_H_
#define ALLFOLD_BENCH_GPU_TEAM_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <source_location>
#include <vector>

#include "bench/case.h"

namespace allfold::bench {

// Throws unless `status` is success.
void Check(cudaError_t status, std::source_location where = std::source_location::current());

using DeviceMemory = std::shared_ptr<void>;
using Graph = client::Owner<CUgraph_st, cudaGraphDestroy>;
using GraphExec = client::Owner<CUgraphExec_st, cudaGraphExecDestroy>;
using Stream = client::Owner<CUstream_st, cudaStreamDestroy>;
using Event = client::Owner<CUevent_st, cudaEventDestroy>;

// Zeroed memory on the current device. Like freeing, this waits for the whole device, so no
// collective may be running.
DeviceMemory Allocate(size_t bytes);

// On the current device.
Event NewEvent(unsigned flags = cudaEventDefault);
Stream NewStream();

// What `work` puts on the stream, captured in relaxed mode.
Graph Capture(cudaStream_t stream, const std::function<void()>& work);
GraphExec Instantiate(const Graph& graph, cudaStream_t stream);

// Host memory that kernels of all ranks can reach. Read and write it through volatile.
struct Signals {
  uint32_t open_gate;      // The ticket of the last gate that the host opened.
  uint32_t late_gate;      // The ticket of the last gate that gave up waiting.
  uint32_t wrong_element;  // One more than the index of some wrong result, or 0.
};

struct Rank {
  int index = 0;
  int device = 0;
  int max_blocks = 0;  // The rank's share of its GPU's multiprocessors.
  cudaStream_t stream = nullptr;
  Event start, stop;
  DeviceMemory source;  // What the kernel before a call copies to `input`.
  DeviceMemory input, output;
  DeviceMemory residual, residual_output, weight;
  DeviceMemory scratch;  // For any contender, with the size of `input`.
};

using RankFunction = std::function<void(const Rank&)>;

// A rank has a GPU to itself if there are enough; otherwise all share GPU 0.
class Team {
 public:
  Team(int size, size_t max_bytes);
  ~Team();

  int size() const { return static_cast<int>(ranks_.size()); }
  const std::vector<Rank>& ranks() const { return ranks_; }
  size_t max_bytes() const { return max_bytes_; }
  bool shares_gpu() const { return shares_gpu_; }
  volatile Signals* signals() const { return signals_.get(); }

  // Calls `function` on every rank's thread and waits for all, which makes it a host barrier. Then
  // throws the first exception, if any.
  void Run(const RankFunction& function);

  // Calls `function` for one rank after another, on this thread with that rank's device current.
  void ForEach(const RankFunction& function) const;

  // Waits until every rank's stream is idle.
  void Drain() const;

  void EnablePeerAccess() const;

  // For a contender with an allocator of its own, which swaps them back when it ends.
  void SwapBuffers(int index, DeviceMemory& input, DeviceMemory& output) {
    ranks_[index].input.swap(input);
    ranks_[index].output.swap(output);
  }

 private:
  class Threads;

  size_t max_bytes_;
  bool shares_gpu_ = false;
  client::Owner<Signals, cudaFreeHost> signals_;
  std::vector<Stream> streams_;
  std::vector<Rank> ranks_;
  std::unique_ptr<Threads> threads_;
};

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_GPU_TEAM_H_
