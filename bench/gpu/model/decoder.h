// One of two ranks' halves of a decoder in the shape of Llama 3.2 1B, with random bfloat16 weights.
// What matters to a collective is real: each step streams 1.2 GB of weights through the L2 cache,
// in ordinary kernels. Position encoding and sampling, which touch no collective, are left out.
#ifndef ALLFOLD_BENCH_GPU_MODEL_DECODER_H_
#define ALLFOLD_BENCH_GPU_MODEL_DECODER_H_

#include <functional>
#include <vector>

#include "bench/gpu/team.h"

namespace allfold::bench {

inline constexpr int kModelRanks = 2;
inline constexpr int kLayers = 16;
inline constexpr int kHidden = 2048;
inline constexpr int kSumsPerStep = 2 * kLayers;
inline constexpr size_t kRowBytes = size_t{2} * kHidden;

// The arguments of one all-reduce and the norm after it. Each is one row.
struct Sum {
  void* partial = nullptr;
  void* total = nullptr;
  const void* residual = nullptr;
  const void* weight = nullptr;
  void* residual_output = nullptr;
  void* output = nullptr;
};

// How a step adds up the ranks' partial results.
struct Reducer {
  void* partial;
  void* total;
  bool fused;  // Whether `launch` writes both outputs of the norm, in place of `total`.
  std::function<void(const Sum&)> launch;
};

class Decoder {
 public:
  // On the current device, of whose multiprocessors this rank may count on `share`.
  Decoder(int rank, int share);

  // Puts one token's kernels on the stream, and returns the arguments of the last sum.
  Sum Step(cudaStream_t stream, const Reducer& reducer) const;

 private:
  struct Matrix {
    DeviceMemory data;
    int rows = 0, columns = 0;
  };
  struct Layer {
    Matrix qkv, keys, values, attention_out, gate_up, down, norms;
  };

  void Project(cudaStream_t stream, const Matrix& matrix, const void* input, void* output) const;

  int blocks_;
  std::vector<Layer> layers_;
  Matrix embedding_, head_;
  DeviceMemory residuals_, normed_, wide_, narrow_;
};

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_GPU_MODEL_DECODER_H_
