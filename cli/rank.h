// One rank of perf, doctor or tune, whether it is a thread or a process.
#ifndef ALLFOLD_CLI_RANK_H_
#define ALLFOLD_CLI_RANK_H_

#include <allfold.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "client/api.h"

namespace allfold::cli {

using client::Buffer, client::Check, client::Comm, client::Config, client::Graph;
using client::LibraryError, client::Make, client::NewConfig, client::RouteOf, client::Stream;

// Returns once the stream is idle and its results are good. It polls, since a sleeping thread
// would add its wake-up to a timing.
void Wait(const allfold_comm* comm, uintptr_t stream);

// Such as "cuda/one_shot".
std::string RouteName(const allfold_route& route);

// How ranks that are threads of one process meet without the library.
class ThreadTeam {
 public:
  explicit ThreadTeam(int size) : values_(size) {}

  // Runs `body(rank)` on a thread for each rank, then rethrows the first failure that is not just
  // the echo of another.
  void Run(const std::function<void(int)>& body);

  // These throw once a rank has failed, so no thread waits for one that is gone.
  void Barrier();
  std::vector<double> Gather(int rank, double value);

  bool failed() const { return failed_; }

 private:
  void Fail(bool is_echo);

  std::vector<double> values_;
  std::atomic<size_t> arrived_ = 0;
  std::atomic<unsigned> round_ = 0;
  std::atomic<bool> failed_ = false;
  std::mutex mutex_;
  std::exception_ptr cause_;
  std::exception_ptr echo_;
};

class Rank {
 public:
  // `team` is null for a rank that is a process.
  Rank(Comm comm, ThreadTeam* team);

  allfold_comm* comm() const { return comm_.get(); }
  int index() const { return allfold_comm_get_rank(comm()); }
  int world_size() const { return allfold_comm_get_world_size(comm()); }
  int device() const { return allfold_comm_get_device(comm()); }
  bool on_gpu() const { return device() != ALLFOLD_DEVICE_CPU; }
  bool is_thread() const { return team_ != nullptr; }
  bool prints() const { return index() == 0; }
  allfold_stream* stream() const { return stream_.get(); }  // Null on the CPU.
  uintptr_t stream_handle() const { return allfold_stream_get_handle(stream()); }

  // Such as "2 thread ranks on cuda".
  std::string Describe() const;

  // Every rank calls each of the following, in the same order.

  void Barrier();

  // A barrier on the host for threads that use GPUs, and nothing otherwise. Allocating, copying,
  // freeing and building a graph may wait for the whole device, or hold the driver's lock. That
  // would deadlock with a peer's kernel that waits for ours, so fences keep the two apart.
  void Fence();

  // Each rank's value, in rank order.
  std::vector<double> Gather(double value);

 private:
  Comm comm_;
  ThreadTeam* team_;
  Stream stream_;
  Buffer gathered_;
};

}  // namespace allfold::cli

#endif  // ALLFOLD_CLI_RANK_H_
