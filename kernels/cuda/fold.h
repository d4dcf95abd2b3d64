// The arithmetic of the numerical contract, on one vector from each rank.
#ifndef ALLFOLD_KERNELS_CUDA_FOLD_H_
#define ALLFOLD_KERNELS_CUDA_FOLD_H_

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/machine.h"
#include "kernels/types.h"

namespace allfold::gpu {

template <typename To, typename From>
ALLFOLD_DEVICE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

template <typename T, int N>
struct Elements {
  using Value = T;
  static constexpr int kCount = N;
  T at[N];
};

template <typename T>
ALLFOLD_DEVICE T CanonicalNan() {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  return BitCast<T>(static_cast<Bits>(~Bits{0} >> 1));
}

template <typename T>
ALLFOLD_DEVICE bool IsNan(T value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

// A format widens a vector to the type that it accumulates in, and narrows it back.
template <typename T>
struct Plain {
  using Wide = Elements<T, sizeof(Vec) / sizeof(T)>;

  static ALLFOLD_DEVICE Wide Widen(Vec vector) { return BitCast<Wide>(vector); }
  static ALLFOLD_DEVICE Vec Narrow(Wide wide) {
    if constexpr (std::is_floating_point_v<T>) {
      ALLFOLD_UNROLL
      for (T& value : wide.at) value = IsNan(value) ? CanonicalNan<T>() : value;
    }
    return BitCast<Vec>(wide);
  }
};

template <bool kBrain>
struct Half {
  using Wide = Elements<float, 8>;
  using Pairs = Elements<uint32_t, 4>;

  static ALLFOLD_DEVICE Wide Widen(Vec vector) {
    const auto pairs = BitCast<Pairs>(vector);
    Wide wide;
    ALLFOLD_UNROLL
    for (size_t i = 0; i < Pairs::kCount; ++i) {
      const uint32_t pair = pairs.at[i];
      wide.at[2 * i] = kBrain ? BitCast<float>(pair << 16) : Float16ToFloat(pair & 0xffff);
      wide.at[2 * i + 1] = kBrain ? BitCast<float>(pair & 0xffff0000) : Float16ToFloat(pair >> 16);
    }
    return wide;
  }

  static ALLFOLD_DEVICE Vec Narrow(Wide wide) {
    Pairs pairs;
    ALLFOLD_UNROLL
    for (size_t i = 0; i < Pairs::kCount; ++i) {
      pairs.at[i] = kBrain ? PackBfloat16(wide.at[2 * i], wide.at[2 * i + 1])
                           : PackFloat16(wide.at[2 * i], wide.at[2 * i + 1]);
    }
    return BitCast<Vec>(pairs);
  }
};

// Rounds to nearest even, and saturates.
template <int kFractionBits>
struct Float8 {
  using Traits = Float8Traits<kFractionBits>;
  using Wide = Elements<float, 16>;
  using Bytes = Elements<uint8_t, 16>;

  static ALLFOLD_DEVICE Wide Widen(Vec vector) {
    const auto bytes = BitCast<Bytes>(vector);
    Wide wide;
    ALLFOLD_UNROLL
    for (int i = 0; i < Wide::kCount; ++i) {
      const uint32_t magnitude = bytes.at[i] & 0x7f;
      uint32_t bits = (magnitude << Traits::kShift) + Traits::kRebias;
      if (magnitude >> kFractionBits == 0)
        bits = BitCast<uint32_t>(static_cast<float>(magnitude) * Traits::kLeast);
      if (magnitude > Traits::kLargestBits)
        bits = Traits::kHasInfinity && magnitude == 0x7c ? kInfinity : kInfinity + 1;
      wide.at[i] = BitCast<float>(bits | (bytes.at[i] & 0x80U) << 24);
    }
    return wide;
  }

  static ALLFOLD_DEVICE Vec Narrow(Wide wide) {
    Bytes bytes;
    ALLFOLD_UNROLL
    for (int i = 0; i < Wide::kCount; ++i) {
      const uint32_t bits = BitCast<uint32_t>(wide.at[i]) & 0x7fffffff;
      const auto magnitude = BitCast<float>(bits);
      uint32_t code = (bits - Traits::kRebias + (1U << (Traits::kShift - 1)) - 1 +
                       (bits >> Traits::kShift & 1)) >>
                      Traits::kShift;
      // Added to this, a number is rounded to a multiple of the least.
      if (magnitude < Traits::kLeastNormal)
        code = BitCast<uint32_t>(magnitude + Traits::kLeast * 0x1p23F) & 0xff;
      if (magnitude > Traits::kLargest)
        code = Traits::kHasInfinity && bits == kInfinity ? 0x7c : Traits::kLargestBits;
      bytes.at[i] = bits > kInfinity ? 0x7f : code | (BitCast<uint32_t>(wide.at[i]) >> 24 & 0x80);
    }
    return BitCast<Vec>(bytes);
  }

  static constexpr uint32_t kInfinity = 0x7f800000;
};

// Eight bytes at a time, each 0 or 1.
struct Bools : Plain<uint64_t> {
  static ALLFOLD_DEVICE Wide Widen(Vec vector) { return {Truths(vector.lo), Truths(vector.hi)}; }

  static ALLFOLD_DEVICE uint64_t Truths(uint64_t bytes) {
    constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
    return ((((bytes & kLow) + kLow) | bytes) & ~kLow) >> 7;
  }
};

using Float16 = Half<false>;
using Bfloat16 = Half<true>;
using Float32 = Plain<float>;

template <typename Format, int N>
ALLFOLD_DEVICE Vec Sum(const Vec (&vectors)[N], int count = N) {
  auto sum = Format::Widen(vectors[0]);
  ALLFOLD_UNROLL
  for (int rank = 1; rank < N; ++rank) {
    if (rank >= count) break;
    const auto next = Format::Widen(vectors[rank]);
    ALLFOLD_UNROLL
    for (int i = 0; i < sum.kCount; ++i) sum.at[i] += next.at[i];
  }
  return Format::Narrow(sum);
}

// The bits of Sum, in a sixth of its instructions. Float32 has at least twice the digits of a
// 16-bit float and two more, so rounding a sum of two through it is the same as rounding it once.
template <typename Format>
ALLFOLD_DEVICE Vec SumOfTwo(Vec a, Vec b) {
  if constexpr (std::is_same_v<Format, Float32>) {
    return Sum<Format>({a, b});
  } else {
    auto sums = BitCast<typename Format::Pairs>(a);
    const auto terms = BitCast<typename Format::Pairs>(b);
    ALLFOLD_UNROLL
    for (int i = 0; i < sums.kCount; ++i) {
      sums.at[i] = std::is_same_v<Format, Bfloat16> ? AddBfloat16(sums.at[i], terms.at[i])
                                                    : AddFloat16(sums.at[i], terms.at[i]);
    }
    return BitCast<Vec>(sums);
  }
}

template <typename T>
ALLFOLD_DEVICE T Combine(T a, T b, ReduceOp op) {
  if (op == ReduceOp::kMax || op == ReduceOp::kMin) {
    bool less = a < b;
    if constexpr (std::is_floating_point_v<T>) {
      if (IsNan(a) || IsNan(b)) return CanonicalNan<T>();
      // Equal values differ at most in the sign of zero.
      if (a == b) less = BitCast<std::conditional_t<sizeof(T) == 4, int32_t, int64_t>>(a) < 0;
    }
    return less == (op == ReduceOp::kMax) ? b : a;
  }
  // Unsigned arithmetic wraps where signed would be undefined.
  using Unsigned = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  using Math = std::conditional_t<std::is_integral_v<T>, Unsigned, T>;
  const auto x = static_cast<Math>(a);  // NOLINT(bugprone-signed-char-misuse)
  const auto y = static_cast<Math>(b);  // NOLINT(bugprone-signed-char-misuse)
  return static_cast<T>(op == ReduceOp::kProd ? x * y : x + y);
}

template <typename Format, typename Source>
ALLFOLD_DEVICE Vec FoldAs(const Source& source, int count, ReduceOp op) {
  auto result = Format::Widen(source(0));
  ALLFOLD_NO_UNROLL
  for (int rank = 1; rank < count; ++rank) {
    const auto next = Format::Widen(source(rank));
    ALLFOLD_UNROLL
    for (int i = 0; i < result.kCount; ++i) result.at[i] = Combine(result.at[i], next.at[i], op);
  }
  if (op == ReduceOp::kAvg) {
    using T = typename Format::Wide::Value;
    ALLFOLD_UNROLL
    for (T& value : result.at) value = static_cast<T>(value / static_cast<decltype(+value)>(count));
  }
  return Format::Narrow(result);
}

template <typename Format, typename Source>
ALLFOLD_DEVICE Vec FoldBits(const Source& source, int count, ReduceOp op) {
  auto result = Format::Widen(source(0));
  ALLFOLD_NO_UNROLL
  for (int rank = 1; rank < count; ++rank) {
    const auto next = Format::Widen(source(rank));
    ALLFOLD_UNROLL
    for (int i = 0; i < result.kCount; ++i) {
      const uint64_t both = result.at[i] & next.at[i];
      const uint64_t one = result.at[i] ^ next.at[i];
      result.at[i] = (op != ReduceOp::kXor ? both : 0) | (op != ReduceOp::kAnd ? one : 0);
    }
  }
  return Format::Narrow(result);
}

// Reduces source(0) to source(count - 1), for any type and operator.
template <typename Source>
ALLFOLD_DEVICE_COLD Vec Fold(Source source, int count, DType dtype, ReduceOp op) {
  if (IsBitwise(op) && dtype != DType::kBool) return FoldBits<Plain<uint64_t>>(source, count, op);
  switch (dtype) {
    case DType::kBool:
      return FoldBits<Bools>(source, count, OnBools(op));
    case DType::kInt16:
      return FoldAs<Plain<int16_t>>(source, count, op);
    case DType::kUint16:
      return FoldAs<Plain<uint16_t>>(source, count, op);
    case DType::kFloat8E4M3:
      return FoldAs<Float8<3>>(source, count, op);
    case DType::kFloat8E5M2:
      return FoldAs<Float8<2>>(source, count, op);
    case DType::kInt8:
      return FoldAs<Plain<int8_t>>(source, count, op);
    case DType::kUint8:
      return FoldAs<Plain<uint8_t>>(source, count, op);
    case DType::kInt32:
      return FoldAs<Plain<int32_t>>(source, count, op);
    case DType::kUint32:
      return FoldAs<Plain<uint32_t>>(source, count, op);
    case DType::kInt64:
      return FoldAs<Plain<int64_t>>(source, count, op);
    case DType::kUint64:
      return FoldAs<Plain<uint64_t>>(source, count, op);
    case DType::kFloat16:
      return FoldAs<Float16>(source, count, op);
    case DType::kFloat32:
      return FoldAs<Float32>(source, count, op);
    case DType::kFloat64:
      return FoldAs<Plain<double>>(source, count, op);
    case DType::kBfloat16:
      break;
  }
  return FoldAs<Bfloat16>(source, count, op);
}

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_FOLD_H_
