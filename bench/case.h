// What one benchmark measures, and what comes of it.
#ifndef ALLFOLD_BENCH_CASE_H_
#define ALLFOLD_BENCH_CASE_H_

#include <allfold.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "client/api.h"

namespace allfold::bench {

using client::Check, client::Comm;

enum class Operation : uint8_t { kAllReduce, kRmsNorm };

enum class Mode : uint8_t {
  kGraph,        // Calls back to back in a CUDA graph.
  kAfterKernel,  // In a graph, each after a kernel that writes its input. The time is the pair's.
  kEager,        // GPU time of calls that are already queued on a stream.
  kHostTime,     // Time that the calling thread spends in an eager call.
  kHostMemory,   // As kGraph, with every byte between ranks going through host memory.
  kModel,        // In a model's decode graph, from the kernel before to the kernel after.
  kCpu,          // Blocking calls between CPU processes.
};

struct Case {
  Operation operation = Operation::kAllReduce;
  Mode mode = Mode::kGraph;
  allfold_dtype dtype = ALLFOLD_DTYPE_BFLOAT16;  // Or float32.
  int ranks = 2;
  size_t rows = 1;
  size_t bytes = 0;  // Of one rank's input.

  size_t count() const { return bytes / (dtype == ALLFOLD_DTYPE_FLOAT32 ? 4 : 2); }
  size_t width() const { return count() / rows; }
  // Whether it is the GPU's time in its own memory, which every peer has.
  bool on_gpu() const {
    return mode == Mode::kGraph || mode == Mode::kAfterKernel || mode == Mode::kEager;
  }
  bool captured() const {
    return mode == Mode::kGraph || mode == Mode::kAfterKernel || mode == Mode::kHostMemory;
  }
};

struct Result {
  double microseconds = 0;  // For one call.
  int blocks = 0;           // A rank's largest grid, where it is known.
  std::string variant;      // The settings that gave this time.
  std::string left_out;     // Why there is no time, when that is no fault.
  std::string error;
  std::map<std::string, double> details;  // Further figures, which bench/results.py describes.
};

std::string Name(Operation operation);
std::string Name(Mode mode);
std::string Name(allfold_dtype dtype);

double Median(std::vector<double> samples);

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_CASE_H_
