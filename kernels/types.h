// Element types and operators, with the numbers of the C API. What the library knows about a type
// is its row of kDTypes; only the arithmetic is elsewhere, in a switch for each kind of processor.
#ifndef ALLFOLD_KERNELS_TYPES_H_
#define ALLFOLD_KERNELS_TYPES_H_

#include <array>
#include <bit>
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

// What holds of a type, as bits.
enum DTypeTrait : uint8_t {
  // A failed call fills an output with NaN, which is a pattern with every bit set but maybe the
  // sign.
  kNanFilled = 1,
  // A reduction may lose bit 32 of a word whose top 32 bits are all set, as the mailbox's escape
  // does: the element that has this bit is a NaN with or without it. That is not so of every float.
  kEscapable = 2,
  // It has kernels of its own for sums, and the fused norm takes it.
  kActivation = 4,
};

struct DTypeRow {
  DType dtype;
  const char* name;
  size_t size;
  unsigned traits;
};

inline constexpr std::array kDTypes = {
    DTypeRow{DType::kInt8, "int8", 1, 0},
    DTypeRow{DType::kUint8, "uint8", 1, 0},
    DTypeRow{DType::kInt32, "int32", 4, 0},
    DTypeRow{DType::kUint32, "uint32", 4, 0},
    DTypeRow{DType::kInt64, "int64", 8, 0},
    DTypeRow{DType::kUint64, "uint64", 8, 0},
    DTypeRow{DType::kFloat16, "float16", 2, kNanFilled | kEscapable | kActivation},
    DTypeRow{DType::kFloat32, "float32", 4, kNanFilled | kEscapable | kActivation},
    DTypeRow{DType::kFloat64, "float64", 8, kNanFilled | kEscapable},
    DTypeRow{DType::kBfloat16, "bfloat16", 2, kNanFilled | kEscapable | kActivation},
};
inline constexpr int kDTypeCount = kDTypes.size();

// The rows by number. There may be gaps, and every number is below 64.
inline constexpr auto kDTypesByNumber = [] {
  std::array<const DTypeRow*, 64> rows{};
  for (const DTypeRow& row : kDTypes) rows.at(static_cast<size_t>(row.dtype)) = &row;
  return rows;
}();

// Null for a number that is no type's.
constexpr const DTypeRow* FindDType(uint64_t number) {
  return number < kDTypesByNumber.size() ? kDTypesByNumber[number] : nullptr;
}

constexpr size_t SizeOf(DType dtype) { return kDTypesByNumber[static_cast<size_t>(dtype)]->size; }

// The numbers of the types that have all of `kTraits`, as bits.
template <unsigned kTraits>
inline constexpr uint64_t kDTypesWith = [] {
  uint64_t numbers = 0;
  for (const DTypeRow& row : kDTypes) {
    if ((row.traits & kTraits) == kTraits) numbers |= uint64_t{1} << static_cast<int>(row.dtype);
  }
  return numbers;
}();

// For kernels too: it reads no table at run time, and is one comparison where that suffices.
template <DTypeTrait kTrait>
constexpr bool Is(DType dtype) {
  constexpr uint64_t kWith = kDTypesWith<kTrait>;
  constexpr int kFirst = std::countr_zero(kWith);
  if constexpr (kWith >> kFirst == kDTypesWith<0> >> kFirst) {
    return dtype >= static_cast<DType>(kFirst);
  } else {
    return (kWith >> static_cast<int>(dtype) & 1) != 0;
  }
}

enum class ReduceOp : uint8_t { kSum, kProd, kMax, kMin, kAvg };
inline constexpr std::array kReduceOpNames = {"sum", "prod", "max", "min", "avg"};
inline constexpr int kReduceOpCount = kReduceOpNames.size();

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
