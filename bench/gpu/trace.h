// When each kernel of the process ran, from CUPTI. Recording slows kernels down a little.
#ifndef ALLFOLD_BENCH_GPU_TRACE_H_
#define ALLFOLD_BENCH_GPU_TRACE_H_

#include <cstdint>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

namespace allfold::bench {

struct KernelRun {
  std::string_view name;       // Mangled. It lasts as long as the process.
  int64_t start = 0, end = 0;  // In nanoseconds.
  uint32_t device = 0, stream = 0;
  int blocks = 0, threads = 0;
};

// Once in a process, before it makes a graph.
void StartRecording();

// The kernels that have ended since the last call, by their start.
std::vector<KernelRun> TakeRecorded();

// Records while it lives, and writes Chrome's trace format with a track for each stream.
class Trace {
 public:
  explicit Trace(const std::string& path);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

 private:
  std::ofstream file_;
};

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_GPU_TRACE_H_
