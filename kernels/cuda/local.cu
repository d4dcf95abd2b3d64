#include "kernels/cuda/entry.cuh"
#include "kernels/cuda/fold.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/local.h"
#include "kernels/cuda/span.h"

namespace allfold::gpu {
namespace {

constexpr int kThreads = 256;
constexpr uint64_t kMaxBlocks = 1024;
constexpr uint64_t kMaxPoisonBlocks = 16;  // It follows every call, and nearly always does nothing.

struct PartSource {
  const char* parts;
  uint64_t stride;
  uint64_t bytes;
  uint64_t index;

  __device__ Vec operator()(int part) const {
    return Span<false>(parts + part * stride, bytes).From(index).Get(0);
  }
};

template <typename Action>
__device__ void ForEachVector(uint64_t bytes, Action action) {
  const uint64_t step = uint64_t{BlockCount()} * ThreadCount();
  for (uint64_t i = BlockIndex() * ThreadCount() + ThreadIndex(); i < VectorsIn(bytes); i += step) {
    action(i);
  }
}

__global__ void ReduceParts(const char* parts, uint64_t stride, int part_count, uint64_t bytes,
                            DType dtype, ReduceOp op, char* output) {
  ForEachVector(bytes, [&](uint64_t i) {
    const Vec result = Fold(PartSource{parts, stride, bytes, i}, part_count, dtype, op);
    Span<false>(output, bytes).From(i).Set(0, result);
  });
}

__global__ void PoisonIf(const uint32_t* failed, char* output, uint64_t bytes) {
  if (!SyncAny(ThreadIndex() == 0 && LoadRelaxed(failed) != 0)) return;
  ForEachVector(bytes,
                [&](uint64_t i) { Span<false>(output, bytes).From(i).Set(0, {kEmpty, kEmpty}); });
}

int BlocksFor(uint64_t bytes, uint64_t most) {
  return static_cast<int>(Min(DivideUp(VectorsIn(bytes), kThreads), most));
}

}  // namespace

cudaError_t LoadLocalKernels() { return LoadAll(ReduceParts, PoisonIf); }

cudaError_t LaunchReduceParts(const void* parts, uint64_t stride, int part_count, uint64_t count,
                              DType dtype, ReduceOp op, void* output, cudaStream_t stream) {
  if (count == 0) return cudaSuccess;
  const uint64_t bytes = count * SizeOf(dtype);
  return Start(ReduceParts, BlocksFor(bytes, kMaxBlocks), kThreads, stream,
               static_cast<const char*>(parts), stride, part_count, bytes, dtype, op,
               static_cast<char*>(output));
}

cudaError_t LaunchAddRmsNorm(void* values, uint64_t rows, uint32_t hidden_size, DType dtype,
                             const NormForm& form, const NormOperands& operands,
                             cudaStream_t stream) {
  if (rows == 0 || hidden_size == 0) return cudaSuccess;
  Args args{};
  args.output = static_cast<char*>(values);
  args.row_bytes = hidden_size * SizeOf(dtype);
  args.bytes = rows * args.row_bytes;
  args.dtype = dtype;
  args.layout.lanes = kMaxLanes;  // A whole GPU.
  SetNorm(form, operands, args);
  const Plan plan = MakePlan(Kernel::kAddRmsNorm, args);
  return Launch(plan, args, /*dependent=*/false, stream);
}

cudaError_t LaunchPoisonIf(const uint32_t* failed, void* output, uint64_t bytes,
                           cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  return Start(PoisonIf, BlocksFor(bytes, kMaxPoisonBlocks), kThreads, stream, failed,
               static_cast<char*>(output), bytes);
}

}  // namespace allfold::gpu
