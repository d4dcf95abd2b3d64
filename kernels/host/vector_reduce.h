// The reduction loop, for any Target of vector_formats.h.
#ifndef ALLFOLD_KERNELS_HOST_VECTOR_REDUCE_H_
#define ALLFOLD_KERNELS_HOST_VECTOR_REDUCE_H_

#include "kernels/host/loops.h"
#include "kernels/host/vector_formats.h"

namespace allfold::host {

template <typename Target>
class VectorReduce {
 public:
  static void Run(DType dtype, ReduceOp op, const Reduction& reduction) {
    switch (dtype) {
      case DType::kBool:
        return RunBitwise<BoolFormat<Target>>(OnBools(op), reduction);
      case DType::kInt16:
        return RunInteger<int16_t>(op, reduction);
      case DType::kUint16:
        return RunInteger<uint16_t>(op, reduction);
      case DType::kFloat8E4M3:
        return RunOp<Float8Format<Target, 3>>(op, reduction);
      case DType::kFloat8E5M2:
        return RunOp<Float8Format<Target, 2>>(op, reduction);
      case DType::kInt8:
        return RunInteger<int8_t>(op, reduction);
      case DType::kUint8:
        return RunInteger<uint8_t>(op, reduction);
      case DType::kInt32:
        return RunInteger<int32_t>(op, reduction);
      case DType::kUint32:
        return RunInteger<uint32_t>(op, reduction);
      case DType::kInt64:
        return RunInteger<int64_t>(op, reduction);
      case DType::kUint64:
        return RunInteger<uint64_t>(op, reduction);
      case DType::kFloat16:
        return RunOp<Float16Format<Target>>(op, reduction);
      case DType::kFloat32:
        return RunOp<PlainFormat<Target, float>>(op, reduction);
      case DType::kFloat64:
        return RunOp<PlainFormat<Target, double>>(op, reduction);
      case DType::kBfloat16:
        return RunOp<Bfloat16Format<Target>>(op, reduction);
    }
  }

 private:
  using L = Lanes<Target>;
  using Words = typename L::Words;

  // Sums and products are unsigned, which wraps.
  template <typename T>
  static void RunInteger(ReduceOp op, const Reduction& reduction) {
    if (IsBitwise(op)) return RunBitwise<PlainFormat<Target, uint32_t>>(op, reduction);
    RunOp<PlainFormat<Target, T>, PlainFormat<Target, std::make_unsigned_t<T>>>(op, reduction);
  }

  template <typename Format>
  static void RunBitwise(ReduceOp op, const Reduction& reduction) {
    if (op == ReduceOp::kAnd) return Loop<Format, ReduceOp::kAnd>(reduction);
    if (op == ReduceOp::kOr) return Loop<Format, ReduceOp::kOr>(reduction);
    Loop<Format, ReduceOp::kXor>(reduction);
  }

  template <typename Format, typename Arithmetic = Format>
  static void RunOp(ReduceOp op, const Reduction& reduction) {
    constexpr bool kFloat = std::is_floating_point_v<typename Format::Scalar>;
    if (op == ReduceOp::kSum) return Loop<Arithmetic, ReduceOp::kSum>(reduction);
    if (op == ReduceOp::kProd) return Loop<Arithmetic, ReduceOp::kProd>(reduction);
    if (op == ReduceOp::kMax) return Loop<Format, ReduceOp::kMax>(reduction);
    if (op == ReduceOp::kMin) return Loop<Format, ReduceOp::kMin>(reduction);
    Loop<Arithmetic, kFloat ? ReduceOp::kAvg : ReduceOp::kSum>(reduction);
  }

  template <typename Format, ReduceOp kOp>
  [[gnu::noinline, gnu::flatten]] static void Loop(const Reduction& reduction) {
    constexpr size_t kBytes = Target::kBytes;
    const Reduction job = reduction;  // Stores of bytes could change the original.
    const auto [sources, source_count, bytes, output, copies, copy_count, lead] = job;
    for (size_t at = 0; at < bytes; at += 2 * kBytes) {
      if (at % kBlockBytes == 0 && at + lead < bytes) Prefetch(job, at + lead);
      auto low = Format::Decode(L::Load(sources[0] + at));
      auto high = Format::Decode(L::Load(sources[0] + at + kBytes));
      for (size_t source = 1; source < source_count; ++source) {
        low = Combine<kOp>(low, Format::Decode(L::Load(sources[source] + at)));
        high = Combine<kOp>(high, Format::Decode(L::Load(sources[source] + at + kBytes)));
      }
      if constexpr (kOp == ReduceOp::kAvg) {
        low = Divide(low, static_cast<typename Format::Scalar>(source_count));
        high = Divide(high, static_cast<typename Format::Scalar>(source_count));
      }
      const Words low_words = Format::Encode(low);
      const Words high_words = Format::Encode(high);
      L::Store(low_words, output + at);
      L::Store(high_words, output + at + kBytes);
      for (size_t copy = 0; copy < copy_count; ++copy) {
        std::byte* const place = copies[copy] + at;
        L::Store(low_words, place);
        L::Store(high_words, place + kBytes);
      }
    }
  }

  template <ReduceOp kOp, typename V>
  static V Combine(V a, V b) {
    if constexpr (std::is_class_v<V>) {
      return {Combine<kOp>(a.first, b.first), Combine<kOp>(a.second, b.second)};
    } else if constexpr (kOp == ReduceOp::kAnd) {
      return a & b;
    } else if constexpr (kOp == ReduceOp::kOr) {
      return a | b;
    } else if constexpr (kOp == ReduceOp::kXor) {
      return a ^ b;
    } else if constexpr (kOp == ReduceOp::kSum || kOp == ReduceOp::kAvg) {
      return a + b;
    } else if constexpr (kOp == ReduceOp::kProd) {
      return a * b;
    } else if constexpr (std::is_integral_v<std::remove_cvref_t<decltype(a[0])>>) {
      return (kOp == ReduceOp::kMax ? a > b : a < b) ? a : b;
    } else if constexpr (kOp == ReduceOp::kMin) {
      return FloatMin(a, b);
    } else {
      return -FloatMin(-a, -b);
    }
  }

  // The two choices differ only for zeros and NaN. Their union then keeps -0, or is a NaN.
  template <typename V>
  static V FloatMin(V a, V b) {
    return reinterpret_cast<V>(reinterpret_cast<Words>(a < b ? a : b) |
                               reinterpret_cast<Words>(b < a ? b : a));
  }

  template <typename V, typename Scalar>
  static V Divide(V values, Scalar divisor) {
    if constexpr (std::is_class_v<V>) {
      return {Divide(values.first, divisor), Divide(values.second, divisor)};
    } else {
      return values / divisor;
    }
  }
};

}  // namespace allfold::host

#endif  // ALLFOLD_KERNELS_HOST_VECTOR_REDUCE_H_
