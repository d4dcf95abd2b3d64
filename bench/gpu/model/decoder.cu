#include <cuda_bf16.h>

#include <cmath>

#include "bench/gpu/kernels.h"
#include "bench/gpu/model/decoder.h"
#include "bench/values.h"

namespace allfold::bench {
// calls.cc knows the kernels by this name, and by that of the first.
namespace decoder_kernels {

using Half = __nv_bfloat16;

// A rank's part of each.
constexpr int kHeads = 32 / kModelRanks;
constexpr int kKeyHeads = 8 / kModelRanks;
constexpr int kUnits = 8192 / kModelRanks;
constexpr int kWords = 128256 / kModelRanks;

constexpr int kHeadSize = 64;
constexpr int kContext = 128;
constexpr int kThreads = 256;
constexpr int kBlocksPerProcessor = 4;  // Both ranks' kernels fit at once.
constexpr float kDeviation = 9;         // Of Value().

struct alignas(16) Vector {
  static constexpr int kSize = 8;
  Half items[kSize];
};
static_assert(kThreads * Vector::kSize == kHidden);

__device__ Vector Load(const void* data, size_t vector) {
  const uint4 bits = static_cast<const uint4*>(data)[vector];
  Vector result;
  memcpy(static_cast<void*>(&result), &bits, sizeof(bits));
  return result;
}

__device__ void Store(void* data, size_t vector, const Vector& value) {
  uint4 bits;
  memcpy(&bits, &value, sizeof(bits));
  static_cast<uint4*>(data)[vector] = bits;
}

__device__ float Dot(const void* left, const void* right, int first, int step, int vectors) {
  float sum = 0;
#pragma unroll 4
  for (int i = first; i < vectors; i += step) {
    const Vector a = Load(left, i);
    const Vector b = Load(right, i);
    for (int e = 0; e < Vector::kSize; ++e) sum = fmaf(a.items[e], b.items[e], sum);
  }
  return sum;
}

__device__ float WarpSum(float value) {
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  return value;
}

__global__ void Randomise(Half* data, uint32_t count, uint32_t seed, uint32_t source, float scale) {
  for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    data[i] = Half(Value(seed, source, i) * scale);
  }
}

__global__ void Embed(const Half* word, Half* residual, Half* normed) {
  const Vector value = Load(word, threadIdx.x);
  Store(residual, threadIdx.x, value);
  Store(normed, threadIdx.x, value);
}

// A warp for each row.
__global__ void __launch_bounds__(kThreads, kBlocksPerProcessor + 1)
    Multiply(const Half* __restrict__ matrix, int rows, int columns, const Half* __restrict__ input,
             Half* __restrict__ output) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int warps = static_cast<int>(gridDim.x * blockDim.x / 32);
  for (int row = static_cast<int>((blockIdx.x * blockDim.x + threadIdx.x) / 32); row < rows;
       row += warps) {
    const Half* weights = matrix + static_cast<size_t>(row) * columns;
    const float sum = WarpSum(Dot(weights, input, lane, 32, columns / Vector::kSize));
    if (lane == 0) output[row] = Half(sum);
  }
}

// A block for each head, and a thread for each earlier token.
__global__ void Attend(const Half* queries, const Half* keys, const Half* values, Half* output) {
  __shared__ float weights[kContext];
  const size_t head = blockIdx.x;
  const size_t cache = head / (kHeads / kKeyHeads) * kContext * kHeadSize;
  const Half* key = keys + cache + size_t{threadIdx.x} * kHeadSize;
  weights[threadIdx.x] =
      expf(Dot(key, queries + head * kHeadSize, 0, 1, kHeadSize / Vector::kSize));
  __syncthreads();
  if (threadIdx.x >= kHeadSize) return;
  float total = 0;
  float mixed = 0;
#pragma unroll 16
  for (size_t token = 0; token < kContext; ++token) {
    total += weights[token];
    mixed = fmaf(weights[token], values[cache + token * kHeadSize + threadIdx.x], mixed);
  }
  output[head * kHeadSize + threadIdx.x] = Half(mixed / total);
}

__global__ void Activate(const Half* gate_up, Half* output) {
  const uint32_t unit = blockIdx.x * blockDim.x + threadIdx.x;
  const float gate = gate_up[unit];
  output[unit] = Half(gate / (1 + expf(-gate)) * static_cast<float>(gate_up[kUnits + unit]));
}

__global__ void AddAndNorm(Sum sum) {
  __shared__ float partials[kThreads / 32];
  Vector row = Load(sum.total, threadIdx.x);
  const Vector residual = Load(sum.residual, threadIdx.x);
  const Vector weight = Load(sum.weight, threadIdx.x);
  float squares = 0;
  for (int e = 0; e < Vector::kSize; ++e) {
    row.items[e] += residual.items[e];
    squares = fmaf(row.items[e], row.items[e], squares);
  }
  Store(sum.residual_output, threadIdx.x, row);
  squares = WarpSum(squares);
  if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = 0;
  for (const float partial : partials) squares += partial;
  const float scale = rsqrtf(squares / kHidden + kEpsilon);
  for (int e = 0; e < Vector::kSize; ++e) {
    row.items[e] = Half(static_cast<float>(row.items[e]) * scale) * weight.items[e];
  }
  Store(sum.output, threadIdx.x, row);
}

Half* At(const DeviceMemory& memory, size_t row = 0) {
  return static_cast<Half*>(memory.get()) + row * kHidden;
}

}  // namespace decoder_kernels

using namespace decoder_kernels;  // NOLINT(google-build-using-namespace)

Decoder::Decoder(int rank, int share)
    : blocks_(share * kBlocksPerProcessor),
      residuals_(Allocate(2 * kRowBytes)),
      normed_(Allocate(kRowBytes)),
      wide_(Allocate(kWords * sizeof(Half))),
      narrow_(Allocate(kUnits * sizeof(Half))) {
  uint32_t seed = 0;
  const auto random = [&](int rows, int columns, int source, float scale) {
    const uint32_t count = rows * columns;
    Matrix matrix = {Allocate(count * sizeof(Half)), rows, columns};
    Randomise<<<blocks_, kThreads>>>(At(matrix.data), count, ++seed, source, scale / kDeviation);
    Check(cudaGetLastError());
    return matrix;
  };
  // A shard keeps the size of its input's elements, and the rest is the same on both ranks.
  const auto shard = [&](int rows, int columns) {
    return random(rows, columns, rank, 1 / std::sqrt(static_cast<float>(columns)));
  };
  for (int layer = 0; layer < kLayers; ++layer) {
    layers_.push_back({shard((kHeads + 2 * kKeyHeads) * kHeadSize, kHidden),
                       shard(kKeyHeads * kContext, kHeadSize),
                       shard(kKeyHeads * kContext, kHeadSize), shard(kHidden, kHeads * kHeadSize),
                       shard(2 * kUnits, kHidden), shard(kHidden, kUnits),
                       random(2, kHidden, 0, 1)});
  }
  embedding_ = random(1, kHidden, 0, 1);
  head_ = shard(kWords, kHidden);
  Check(cudaDeviceSynchronize());
}

void Decoder::Project(cudaStream_t stream, const Matrix& matrix, const void* input,
                      void* output) const {
  Multiply<<<blocks_, kThreads, 0, stream>>>(At(matrix.data), matrix.rows, matrix.columns,
                                             static_cast<const Half*>(input),
                                             static_cast<Half*>(output));
  Check(cudaGetLastError());
}

Sum Decoder::Step(cudaStream_t stream, const Reducer& reducer) const {
  Sum sum;
  const auto reduce = [&](const Layer& layer, int half) {
    sum = {reducer.partial,          reducer.total,
           At(residuals_, half),     At(layer.norms.data, half),
           At(residuals_, 1 - half), At(normed_)};
    reducer.launch(sum);
    if (!reducer.fused) AddAndNorm<<<1, kThreads, 0, stream>>>(sum);
  };
  Embed<<<1, kThreads, 0, stream>>>(At(embedding_.data), At(residuals_), At(normed_));
  for (const Layer& layer : layers_) {
    Project(stream, layer.qkv, At(normed_), At(wide_));
    Attend<<<kHeads, kContext, 0, stream>>>(At(wide_), At(layer.keys.data), At(layer.values.data),
                                            At(narrow_));
    Project(stream, layer.attention_out, At(narrow_), reducer.partial);
    reduce(layer, 0);
    Project(stream, layer.gate_up, At(normed_), At(wide_));
    Activate<<<kUnits / kThreads, kThreads, 0, stream>>>(At(wide_), At(narrow_));
    Project(stream, layer.down, At(narrow_), reducer.partial);
    reduce(layer, 1);
  }
  Project(stream, head_, At(normed_), At(wide_));
  return sum;
}

}  // namespace allfold::bench
