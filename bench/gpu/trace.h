// A profiler trace of every kernel in the process, from CUPTI.
#ifndef ALLFOLD_BENCH_GPU_TRACE_H_
#define ALLFOLD_BENCH_GPU_TRACE_H_

#include <string>

namespace allfold::bench {

// Records while it lives, and writes Chrome's trace format with a track for each stream. Tracing
// slows kernels down, so the run's times are not to be quoted. At most one in a process.
class Trace {
 public:
  explicit Trace(const std::string& path);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
};

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_GPU_TRACE_H_
