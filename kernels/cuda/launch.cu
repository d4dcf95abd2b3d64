#include "kernels/cuda/entry.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/local.h"

namespace allfold::gpu {
namespace {

const void* Find(const Variant& variant) {
  switch (variant.kernel) {
    case Kernel::kOneShot:
      return OneShotKernel(variant);
    case Kernel::kTwoShot:
      return TwoShotKernel(variant);
    case Kernel::kChunked:
      return ChunkedKernel(variant);
    case Kernel::kReduceScatter:
    case Kernel::kCopy:
      return ExchangeKernel(variant);
    case Kernel::kRelayAllReduce:
    case Kernel::kRelayReduceScatter:
    case Kernel::kRelayCopy:
      return RelayKernel(variant);
    case Kernel::kOneShotRmsNorm:
    case Kernel::kTwoShotRmsNorm:
    case Kernel::kSumRows:
    case Kernel::kAddRmsNorm:
      return RmsNormKernel(variant);
  }
  return nullptr;
}

}  // namespace

cudaError_t LoadKernels() {
  for (int kernel = 0; kernel < kKernelCount; ++kernel) {
    for (const DType dtype : {DType::kFloat16, DType::kBfloat16, DType::kFloat32}) {
      for (const int world : {1, 2, 4, 8}) {
        const auto find = [&](bool once) {
          return Find({static_cast<Kernel>(kernel), dtype, world, world > 1, once});
        };
        if (const cudaError_t error = LoadAll(find(false), find(true))) return error;
      }
    }
  }
  if (const cudaError_t error = LoadControlKernels()) return error;
  if (const cudaError_t error = LoadPipeKernels()) return error;
  if (const cudaError_t error = LoadRemapCheck()) return error;
  return LoadLocalKernels();
}

cudaError_t ClusterFits(const Plan& plan, cudaStream_t stream, bool* fits) {
  const cudaLaunchConfig_t config = {.gridDim = plan.blocks,
                                     .blockDim = plan.threads,
                                     .dynamicSmemBytes = 0,
                                     .stream = stream,
                                     .attrs = nullptr,
                                     .numAttrs = 0};
  int most = 0;
  const cudaError_t error =
      cudaOccupancyMaxPotentialClusterSize(&most, Find(plan.variant), &config);
  *fits = static_cast<int>(plan.cluster) <= most;
  return error;
}

cudaError_t Launch(const Plan& plan, const Args& args, bool dependent, cudaStream_t stream) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (dependent) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (plan.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {plan.cluster, 1, 1};
  }
  const cudaLaunchConfig_t config = {.gridDim = plan.blocks,
                                     .blockDim = plan.threads,
                                     .dynamicSmemBytes = 0,
                                     .stream = stream,
                                     .attrs = attributes,
                                     .numAttrs = count};
  void* argument = const_cast<Args*>(&args);
  return cudaLaunchKernelExC(&config, Find(plan.variant), &argument);
}

}  // namespace allfold::gpu
