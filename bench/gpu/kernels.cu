#include <cuda_bf16.h>

#include <algorithm>
#include <cmath>

#include "bench/gpu/kernels.h"
#include "bench/values.h"

namespace allfold::bench {
namespace {

constexpr int kThreads = 512;
constexpr int kCopyUnroll = 4;
constexpr int kMaxRowVectors = 4;  // For each thread: a row of 8,192 float32.

// Sources of Value() that are no rank.
constexpr uint32_t kResidualSource = 30;
constexpr uint32_t kWeightSource = 31;

template <typename T>
struct Buffers {
  explicit Buffers(const Rank& rank)
      : source(static_cast<T*>(rank.source.get())),
        input(static_cast<T*>(rank.input.get())),
        output(static_cast<T*>(rank.output.get())),
        residual(static_cast<T*>(rank.residual.get())),
        residual_output(static_cast<T*>(rank.residual_output.get())),
        weight(static_cast<T*>(rank.weight.get())),
        scratch(static_cast<T*>(rank.scratch.get())) {}

  T *source, *input, *output, *residual, *residual_output, *weight, *scratch;
};

template <typename T>
struct alignas(16) Vector {
  static constexpr int kSize = 16 / sizeof(T);
  T items[kSize];
};

template <typename T>
__device__ Vector<T> Load(const T* data, uint32_t vector) {
  const uint4 bits = reinterpret_cast<const uint4*>(data)[vector];
  Vector<T> result;
  memcpy(static_cast<void*>(&result), &bits, sizeof(bits));
  return result;
}

template <typename T>
__device__ void Store(T* data, uint32_t vector, const Vector<T>& value) {
  uint4 bits;
  memcpy(&bits, &value, sizeof(bits));
  reinterpret_cast<uint4*>(data)[vector] = bits;
}

__device__ float WarpSum(float value) {
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  return value;
}

// Once for each kernel, by a block of whole warps.
__device__ float BlockSum(float value) {
  __shared__ float sums[32];
  const uint32_t lane = threadIdx.x % 32;
  value = WarpSum(value);
  if (lane == 0) sums[threadIdx.x / 32] = value;
  __syncthreads();
  return WarpSum(lane < blockDim.x / 32 ? sums[lane] : 0.0F);
}

template <typename T>
__global__ void Fill(Buffers<T> data, uint32_t count, uint32_t rank, uint32_t seed, bool norm) {
  for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    data.source[i] = data.input[i] = T(Value(seed, rank, i));
    data.output[i] = T(NAN);
    if (!norm) continue;
    data.residual[i] = T(Value(seed, kResidualSource, i));
    data.weight[i] = T(Value(seed, kWeightSource, i));
    data.residual_output[i] = data.scratch[i] = T(NAN);
  }
}

template <typename T>
__global__ void VerifySum(Buffers<T> data, uint32_t count, int ranks, uint32_t seed,
                          volatile Signals* signals) {
  for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    if (static_cast<float>(data.output[i]) == SumOfValues(seed, ranks, i)) continue;
    signals->wrong_element = i + 1;
    return;
  }
}

// A block for each row.
template <typename T>
__global__ void VerifyNorm(Buffers<T> data, uint32_t width, int ranks, uint32_t seed,
                           volatile Signals* signals) {
  const float tolerance = sizeof(T) == 2 ? 1.0F / 64 : 1e-4F;
  const uint32_t first = blockIdx.x * width;
  const auto sum = [&](uint32_t i) {
    return SumOfValues(seed, ranks, i) + Value(seed, kResidualSource, i);
  };
  float squares = 0;
  for (uint32_t j = threadIdx.x; j < width; j += blockDim.x) {
    squares += sum(first + j) * sum(first + j);
  }
  const float root = sqrtf(BlockSum(squares) / width + kEpsilon);
  for (uint32_t j = threadIdx.x; j < width; j += blockDim.x) {
    const uint32_t i = first + j;
    const float expected = sum(i) / root * Value(seed, kWeightSource, j);
    const float miss = fabsf(static_cast<float>(data.output[i]) - expected);
    const bool right = static_cast<float>(data.residual_output[i]) == sum(i) &&
                       miss <= tolerance * fabsf(expected);
    if (!right) signals->wrong_element = i + 1;
  }
}

__device__ uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void Gate(volatile Signals* signals, uint32_t ticket, uint64_t nanoseconds) {
  const uint64_t deadline = Nanoseconds() + nanoseconds;
  while (signals->open_gate != ticket) {
    if (Nanoseconds() < deadline) continue;
    signals->late_gate = ticket;
    return;
  }
}

__global__ void Empty() {}

template <bool kUncached>
__global__ void __launch_bounds__(kThreads)
    Copy(const uint4* __restrict__ from, uint32_t vectors, uint4* __restrict__ to) {
  const auto load = [&](uint32_t at) { return kUncached ? __ldcv(from + at) : from[at]; };
  const uint32_t stride = gridDim.x * blockDim.x;
  uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;
  for (; i + (kCopyUnroll - 1) * stride < vectors; i += kCopyUnroll * stride) {
    uint4 values[kCopyUnroll];
    for (int k = 0; k < kCopyUnroll; ++k) values[k] = load(i + k * stride);
    for (int k = 0; k < kCopyUnroll; ++k) to[i + k * stride] = values[k];
  }
  for (; i < vectors; i += stride) to[i] = load(i);
}

// A block for each row, which it reads once and keeps in registers.
template <typename T, int kVectors>
__global__ void __launch_bounds__(kThreads, 2) AddAndNorm(Buffers<T> data, uint32_t row_vectors) {
  constexpr int kSize = Vector<T>::kSize;
  const auto column = [](int k) { return threadIdx.x + k * blockDim.x; };
  const uint32_t first = blockIdx.x * row_vectors;
  Vector<T> weights[kVectors];
  Vector<T> sums[kVectors];
#pragma unroll
  for (int k = 0; k < kVectors; ++k) {
    if (column(k) < row_vectors) weights[k] = Load(data.weight, column(k));
  }
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  float squares = 0;
#pragma unroll
  for (int k = 0; k < kVectors; ++k) {
    if (column(k) >= row_vectors) continue;
    const Vector<T> input = Load(data.scratch, first + column(k));
    const Vector<T> residual = Load(data.residual, first + column(k));
    for (int e = 0; e < kSize; ++e) {
      sums[k].items[e] = input.items[e] + residual.items[e];
      const float sum = sums[k].items[e];
      squares = fmaf(sum, sum, squares);
    }
  }
  const float scale = rsqrtf(__fdividef(BlockSum(squares), row_vectors * kSize) + kEpsilon);
#pragma unroll
  for (int k = 0; k < kVectors; ++k) {
    if (column(k) >= row_vectors) continue;
    Vector<T> output;
    for (int e = 0; e < kSize; ++e) {
      const float weight = weights[k].items[e];
      output.items[e] = T(static_cast<float>(sums[k].items[e]) * scale * weight);
    }
    Store(data.residual_output, first + column(k), sums[k]);
    Store(data.output, first + column(k), output);
  }
}

uint32_t Blocks(size_t items, size_t most) {
  return std::min((items + kThreads - 1) / kThreads, most);
}

template <typename Function>
void WithBuffers(const Rank& rank, const Case& what, Function function) {
  if (what.dtype == ALLFOLD_DTYPE_FLOAT32) {
    function(Buffers<float>(rank));
  } else {
    function(Buffers<__nv_bfloat16>(rank));
  }
  Check(cudaGetLastError());
}

}  // namespace

void LaunchFill(const Rank& rank, const Case& what, uint32_t seed) {
  WithBuffers(rank, what, [&](auto data) {
    Fill<<<Blocks(what.count(), 1024), kThreads, 0, rank.stream>>>(
        data, what.count(), rank.index, seed, what.operation == Operation::kRmsNorm);
  });
}

void LaunchVerify(const Rank& rank, const Case& what, uint32_t seed, volatile Signals* signals) {
  WithBuffers(rank, what, [&](auto data) {
    if (what.operation == Operation::kRmsNorm) {
      VerifyNorm<<<what.rows, kThreads, 0, rank.stream>>>(data, what.width(), what.ranks, seed,
                                                          signals);
    } else {
      VerifySum<<<Blocks(what.count(), 1024), kThreads, 0, rank.stream>>>(
          data, what.count(), what.ranks, seed, signals);
    }
  });
}

void LaunchGate(const Rank& rank, volatile Signals* signals, uint32_t ticket,
                uint64_t nanoseconds) {
  Gate<<<1, 1, 0, rank.stream>>>(signals, ticket, nanoseconds);
  Check(cudaGetLastError());
}

void LaunchEmpty(const Rank& rank) {
  Check(cudaLaunchKernel(Empty, 1, 32, nullptr, 0, rank.stream));
}

void LaunchCopy(const Rank& rank, const void* from, size_t bytes, void* to) {
  Copy<false><<<Blocks(bytes / 16, rank.max_blocks), kThreads, 0, rank.stream>>>(
      static_cast<const uint4*>(from), bytes / 16, static_cast<uint4*>(to));
  Check(cudaGetLastError());
}

void LaunchUncachedCopy(const Rank& rank, const void* from, size_t bytes, void* to) {
  Copy<true><<<Blocks(bytes / 16, rank.max_blocks), kThreads, 0, rank.stream>>>(
      static_cast<const uint4*>(from), bytes / 16, static_cast<uint4*>(to));
  Check(cudaGetLastError());
}

void LaunchAddAndNorm(const Rank& rank, const Case& what, bool dependent_launch) {
  const uint32_t row_vectors = what.bytes / what.rows / 16;
  cudaLaunchAttribute attribute = {};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = what.rows;
  config.blockDim = std::min<uint32_t>(row_vectors, kThreads);
  config.stream = rank.stream;
  config.attrs = &attribute;
  config.numAttrs = dependent_launch ? 1 : 0;
  WithBuffers(rank, what, [&]<typename T>(Buffers<T> data) {
    auto kernel = AddAndNorm<T, kMaxRowVectors>;
    if (row_vectors <= 2 * kThreads) kernel = AddAndNorm<T, 2>;
    if (row_vectors <= kThreads) kernel = AddAndNorm<T, 1>;
    Check(cudaLaunchKernelEx(&config, kernel, data, row_vectors));
  });
}

bool HasDependentLaunch(int device) {
  int major = 0;
  Check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  return major >= 9;
}

}  // namespace allfold::bench
