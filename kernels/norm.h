// What follows the sum in a fused RMSNorm. Every back end computes a row in the same steps, in
// float32 with each step rounded to nearest even and none fused, so that all give the same bits:
//
//   h      = to_dtype(to_dtype(sum over ranks) + residual)
//   part   = ((h0*h0 + h1*h1) + h2*h2) + ...  for each 16 bytes of the row, the last maybe shorter
//   total  = the parts added as a binary tree: neighbours first, padded with zeros to a power of 2
//   factor = 1 / sqrt(total / hidden_size + epsilon)
//   out    = to_dtype((h * factor) * (weight_offset + weight))
//
// FP8 is made from the rounded `out`, in the steps of vLLM's kernels, so fusing changes no bit:
//
//   static   q = to_e4m3(out * (1 / scale))
//   per row  q = to_e4m3(out / scale), where scale = RowScale(the row's largest magnitude)
#ifndef ALLFOLD_KERNELS_NORM_H_
#define ALLFOLD_KERNELS_NORM_H_

#include <cstdint>

#include "kernels/types.h"

namespace allfold {

inline constexpr uint64_t kMaxHiddenSize = 32768;

// The numbers are those of the C API.
enum class Quantization : uint8_t { kNone, kFp8Static, kFp8PerRow };
inline constexpr int kQuantizationCount = 3;

// Which steps a call has. Ranks must agree on it, though no byte between them depends on it.
struct NormForm {
  bool adds_residual = true;
  bool wide_weight = false;  // It is float32, and the rows are not.
  bool offsets_weight = false;
  Quantization quantization = Quantization::kNone;

  constexpr uint64_t ScaleCount(uint64_t rows) const {
    if (quantization == Quantization::kNone) return 0;
    return quantization == Quantization::kFp8PerRow ? rows : 1;
  }
};

// Each rank's own. What the form does not use is null.
struct NormOperands {
  const void* residual = nullptr;
  const void* weight = nullptr;
  void* residual_output = nullptr;  // May be null in any form, or equal `residual`.
  float epsilon = 0;
  float weight_offset = -0.0F;  // Unlike 0, this leaves a weight of -0 as it is.
  void* quantized_output = nullptr;
  float* scales = nullptr;
};

// Of a row whose largest magnitude has these bits. As integers, they put NaN above every number.
constexpr float RowScale(uint32_t largest) {
  constexpr float kLargest = Float8Traits<3>::kLargest;
  constexpr float kLeastScale = 1 / (kLargest * 512);
  if (largest >= 0x7f800000) return __builtin_bit_cast(float, 0x7fffffff);
  const float scale = __builtin_bit_cast(float, largest) / kLargest;
  return scale < kLeastScale ? kLeastScale : scale;
}

}  // namespace allfold

#endif  // ALLFOLD_KERNELS_NORM_H_
