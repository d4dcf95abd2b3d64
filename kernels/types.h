// Element types and operators, with the numbers of the C API. What the library knows about a type
// is its row of kDTypes; only the arithmetic is elsewhere, in a switch for each kind of processor.
#ifndef ALLFOLD_KERNELS_TYPES_H_
#define ALLFOLD_KERNELS_TYPES_H_

#include <array>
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
  kFloat8E4M3,
  kFloat8E5M2,
  kBool = 32,
  kInt16,
  kUint16,
};

// What holds of a type, as bits.
enum DTypeTrait : uint8_t {
  // A failed call fills an output with NaN, which is a pattern with every bit set but maybe the
  // sign.
  kNanFilled = 1,
  // A reduction may lose bit 32 of a word whose top 32 bits are all set, as the mailbox's escape
  // does: the element that has this bit is a NaN with or without it. E4M3's 0xff would become -448.
  kEscapable = 2,
  // It has kernels of its own for sums, and the fused norm takes it.
  kActivation = 4,
  // NCCL may reduce it. It has FP8 from 2.24, but would round to two or three bits at every step.
  kReducedByNccl = 8,
  kTakesBitwise = 16,
  kTakesAverage = 32,
};

struct DTypeRow {
  DType dtype;
  const char* name;
  size_t size;
  unsigned traits;
};

inline constexpr unsigned kAnyInteger = kTakesBitwise | kTakesAverage;
inline constexpr unsigned kAnyFloat = kNanFilled | kTakesAverage;

inline constexpr std::array kDTypes = {
    DTypeRow{DType::kInt8, "int8", 1, kAnyInteger | kReducedByNccl},
    DTypeRow{DType::kUint8, "uint8", 1, kAnyInteger | kReducedByNccl},
    DTypeRow{DType::kInt32, "int32", 4, kAnyInteger | kReducedByNccl},
    DTypeRow{DType::kUint32, "uint32", 4, kAnyInteger | kReducedByNccl},
    DTypeRow{DType::kInt64, "int64", 8, kAnyInteger | kReducedByNccl},
    DTypeRow{DType::kUint64, "uint64", 8, kAnyInteger | kReducedByNccl},
    DTypeRow{DType::kFloat16, "float16", 2, kAnyFloat | kEscapable | kReducedByNccl | kActivation},
    DTypeRow{DType::kFloat32, "float32", 4, kAnyFloat | kEscapable | kReducedByNccl | kActivation},
    DTypeRow{DType::kFloat64, "float64", 8, kAnyFloat | kEscapable | kReducedByNccl},
    DTypeRow{DType::kBfloat16, "bfloat16", 2,
             kAnyFloat | kEscapable | kReducedByNccl | kActivation},
    DTypeRow{DType::kFloat8E4M3, "float8_e4m3", 1, kAnyFloat},
    DTypeRow{DType::kFloat8E5M2, "float8_e5m2", 1, kAnyFloat | kEscapable},
    DTypeRow{DType::kBool, "bool", 1, kTakesBitwise},
    DTypeRow{DType::kInt16, "int16", 2, kAnyInteger},
    DTypeRow{DType::kUint16, "uint16", 2, kAnyInteger},
};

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

// The numbers of the types that have the trait, as bits.
template <DTypeTrait kTrait>
inline constexpr uint64_t kDTypesWith = [] {
  uint64_t numbers = 0;
  for (const DTypeRow& row : kDTypes) {
    // NOLINTNEXTLINE(google-readability-casting): it takes the template argument for a cast.
    if ((row.traits & kTrait) != 0) numbers |= uint64_t{1} << static_cast<int>(row.dtype);
  }
  return numbers;
}();

// For kernels too: it reads no table at run time.
template <DTypeTrait kTrait>
constexpr bool Is(DType dtype) {
  return (kDTypesWith<kTrait> >> static_cast<int>(dtype) & 1) != 0;
}

// The two 8-bit floats: E4M3, which has no infinity, and E5M2.
template <int kFractionBits>
struct Float8Traits {
  static constexpr bool kHasInfinity = kFractionBits == 2;
  static constexpr uint32_t kBias = kHasInfinity ? 15 : 7;
  static constexpr uint32_t kLargestBits = kHasInfinity ? 0x7b : 0x7e;
  static constexpr float kLargest = kHasInfinity ? 57344 : 448;
  static constexpr float kLeastNormal = 1.0F / (1 << (kBias - 1));
  static constexpr float kLeast = kLeastNormal / (1 << kFractionBits);
  // To float32's bits.
  static constexpr int kShift = 23 - kFractionBits;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
};

enum class ReduceOp : uint8_t { kSum, kProd, kMax, kMin, kAvg, kAnd = 32, kOr, kXor };

struct ReduceOpRow {
  ReduceOp op;
  const char* name;
};

inline constexpr std::array kReduceOps = {
    ReduceOpRow{ReduceOp::kSum, "sum"}, ReduceOpRow{ReduceOp::kProd, "prod"},
    ReduceOpRow{ReduceOp::kMax, "max"}, ReduceOpRow{ReduceOp::kMin, "min"},
    ReduceOpRow{ReduceOp::kAvg, "avg"}, ReduceOpRow{ReduceOp::kAnd, "band"},
    ReduceOpRow{ReduceOp::kOr, "bor"},  ReduceOpRow{ReduceOp::kXor, "bxor"},
};

// The row of the operator with this number, or the number of rows.
constexpr size_t FindReduceOp(int64_t number) {
  size_t row = 0;
  while (row < kReduceOps.size() && static_cast<int64_t>(kReduceOps[row].op) != number) ++row;
  return row;
}

constexpr bool IsBitwise(ReduceOp op) { return op >= ReduceOp::kAnd; }

constexpr bool Takes(DType dtype, ReduceOp op) {
  if (IsBitwise(op)) return Is<kTakesBitwise>(dtype);
  return op != ReduceOp::kAvg || Is<kTakesAverage>(dtype);
}

// What an operator comes to on values that are 0 or 1.
constexpr ReduceOp OnBools(ReduceOp op) {
  if (IsBitwise(op)) return op;
  return op == ReduceOp::kProd || op == ReduceOp::kMin ? ReduceOp::kAnd : ReduceOp::kOr;
}

}  // namespace allfold

#endif  // ALLFOLD_KERNELS_TYPES_H_
