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
    default:
      return RmsNormKernel(variant);
  }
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
  return LoadLocalKernels();
}

cudaError_t Launch(const Plan& plan, const Args& args, bool dependent, cudaStream_t stream) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {.gridDim = plan.blocks,
                                     .blockDim = plan.threads,
                                     .dynamicSmemBytes = 0,
                                     .stream = stream,
                                     .attrs = &attribute,
                                     .numAttrs = dependent ? 1U : 0U};
  void* argument = const_cast<Args*>(&args);
  return cudaLaunchKernelExC(&config, Find(plan.variant), &argument);
}

}  // namespace allfold::gpu
