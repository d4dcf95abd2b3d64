// Element types and operators. The numbers are those of the C API.
#ifndef ALLFOLD_KERNELS_TYPES_H_
#define ALLFOLD_KERNELS_TYPES_H_

#include <cstddef>
#include <cstdint>

namespace allfold {

enum class DType : uint8_t {
  kInt8,
  kUint8,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBfloat16,
};
inline constexpr int kDTypeCount = 10;

enum class ReduceOp : uint8_t { kSum, kProd, kMax, kMin, kAvg };
inline constexpr int kReduceOpCount = 5;

constexpr size_t SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kInt8:
    case DType::kUint8:
      return 1;
    case DType::kFloat16:
    case DType::kBfloat16:
      return 2;
    case DType::kInt32:
    case DType::kUint32:
    case DType::kFloat32:
      return 4;
    default:
      return 8;
  }
}

constexpr bool IsFloat(DType dtype) { return dtype >= DType::kFloat16; }

// The widest row of the fused RMSNorm. Every back end computes a row in the same steps, in float32
// with each step rounded to nearest even and none fused, so that all give the same bits:
//
//   h     = to_dtype(to_dtype(sum over ranks) + residual)
//   part  = ((h0*h0 + h1*h1) + h2*h2) + ...   for each 16 bytes of the row, the last maybe shorter
//   total = the parts added as a binary tree: neighbours first, padded with zeros to a power of two
//   scale = 1 / sqrt(total / hidden_size + epsilon)
//   out   = to_dtype((h * scale) * weight)
inline constexpr uint64_t kMaxHiddenSize = 32768;

}  // namespace allfold

#endif  // ALLFOLD_KERNELS_TYPES_H_
