// One rank of perf, doctor or tune, whether it is a thread or a process.
#ifndef ALLFOLD_CLI_RANK_H_
#define ALLFOLD_CLI_RANK_H_

#include <allfold.h>

#include <cstdint>
#include <string>
#include <vector>

#include "cli/api.h"
#include "cli/thread_team.h"

namespace allfold::cli {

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
