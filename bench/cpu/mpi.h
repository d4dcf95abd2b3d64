// Open MPI 4 or 5 as a contender. It is loaded at run time, in a process that mpirun started.
#ifndef ALLFOLD_BENCH_CPU_MPI_H_
#define ALLFOLD_BENCH_CPU_MPI_H_

#include <allfold.h>

#include <string>

#include "bench/case.h"
#include "bench/library.h"

namespace allfold::bench {

// MPI's default error handler ends the job, so no status is returned.
class Mpi {
 public:
  static bool Launched();

  Mpi();
  ~Mpi();
  Mpi(const Mpi&) = delete;
  Mpi& operator=(const Mpi&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }
  std::string Version() const;

  // From rank 0.
  void Broadcast(allfold_unique_id& id) const;

  // MPI has no bfloat16. It moves them as 16-bit words and adds them with a vectorised operator of
  // ours, so it sends no more bytes than allfold does. It rounds at each step, which allfold may
  // not.
  void AllReduce(const Case& what, const void* input, void* output) const;

 private:
  Library library_;
  void* world_;
  int (*finalize_)();
  int (*all_reduce_)(const void*, void*, int, void*, void*, void*);
  void* float_;
  void* word_;
  void* float_sum_;
  void* bfloat16_sum_ = nullptr;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_CPU_MPI_H_
