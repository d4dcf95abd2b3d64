// Element formats as compiler vectors, written once for all instruction sets.
//
// A `Target` gives the vector width, kBytes, and converts float16 with Widen and Narrow. Every
// function depends on it, so that no two instruction sets share a symbol.
#ifndef ALLFOLD_KERNELS_HOST_VECTOR_FORMATS_H_
#define ALLFOLD_KERNELS_HOST_VECTOR_FORMATS_H_

#include "kernels/host/loops.h"

namespace allfold::host {

static_assert(std::endian::native == std::endian::little);

template <typename T, size_t kBytes>
struct VectorOf {
  using Type [[gnu::vector_size(kBytes)]] = T;
};
template <typename T, size_t kBytes>
using Vector = typename VectorOf<T, kBytes>::Type;

template <typename Target>
struct Lanes {
  static constexpr size_t kCount = Target::kBytes / sizeof(uint32_t);
  using Words = Vector<uint32_t, Target::kBytes>;
  using Floats = Vector<float, Target::kBytes>;

  // The 16-bit elements of one vector, as float32.
  struct Pair {
    Floats first;
    Floats second;
  };

  template <typename V = Words>
  static V Load(const void* from) {
    V value;
    std::memcpy(&value, from, sizeof(V));
    return value;
  }

  template <typename V>
  static void Store(V value, void* to) {
    std::memcpy(to, &value, sizeof(V));
  }

  // A comparison sets every bit of a lane, and the contract's NaN has all but the sign.
  template <typename V>
  static V CanonicalNan(V value) {
    const auto is_nan = value != value;  // NOLINT(misc-redundant-expression)
    using Bits = std::remove_const_t<decltype(is_nan)>;
    using Bit = std::conditional_t<sizeof(value[0]) == 4, int32_t, int64_t>;
    constexpr Bit kNan = static_cast<Bit>(~std::make_unsigned_t<Bit>{0} >> 1);
    return reinterpret_cast<V>(is_nan ? Bits{} + kNan : reinterpret_cast<Bits>(value));
  }

  // The even lanes, or with kFirst = 1 the odd ones, of `low` followed by `high`.
  template <size_t kFirst, typename V>
  static V Alternate(V low, V high) {
    return Pick<kFirst>(low, high, std::make_index_sequence<kCount>());
  }

 private:
  template <size_t kFirst, typename V, size_t... kLane>
  static V Pick(V low, V high, std::index_sequence<kLane...> /*lanes*/) {
    return __builtin_shufflevector(low, high, (2 * kLane + kFirst)...);
  }
};

// A format decodes a vector of memory into accumulators, and encodes them with one rounding.
template <typename Target, typename T>
struct PlainFormat {
  using Element = T;
  using Scalar = T;
  using Words = typename Lanes<Target>::Words;
  using Values = Vector<T, Target::kBytes>;

  static Values Decode(Words words) { return reinterpret_cast<Values>(words); }

  static Words Encode(Values values) {
    if constexpr (std::is_floating_point_v<T>) values = Lanes<Target>::CanonicalNan(values);
    return reinterpret_cast<Words>(values);
  }
};

// Each byte becomes 0 or 1.
template <typename Target>
struct BoolFormat : PlainFormat<Target, uint8_t> {
  using Values = Vector<uint8_t, Target::kBytes>;

  static Values Decode(typename Lanes<Target>::Words words) {
    return reinterpret_cast<Values>(reinterpret_cast<Values>(words) != 0) & 1;
  }
};

// The four vectors hold the first to the fourth byte of each word. Encoding saturates.
template <typename Target, int kFractionBits>
struct Float8Format {
  using Scalar = float;
  using Words = typename Lanes<Target>::Words;
  using Floats = typename Lanes<Target>::Floats;
  struct Values {
    typename Lanes<Target>::Pair first;
    typename Lanes<Target>::Pair second;
  };

  static Values Decode(Words words) {
    return {{Widen(words), Widen(words >> 8)}, {Widen(words >> 16), Widen(words >> 24)}};
  }

  static Words Encode(Values values) {
    return Round(values.first.first) | Round(values.first.second) << 8 |
           Round(values.second.first) << 16 | Round(values.second.second) << 24;
  }

  // Leaves each result in the low byte of its lane.
  static Words Round(Floats values) {
    const Words bits = reinterpret_cast<Words>(values) & 0x7fffffffU;
    const auto magnitude = reinterpret_cast<Floats>(bits);
    const Words normal = (bits - Traits::kRebias + ((1U << (Traits::kShift - 1)) - 1) +
                          (bits >> Traits::kShift & 1U)) >>
                         Traits::kShift;
    // Added to this, a number is rounded to a multiple of the least.
    const Words subnormal = reinterpret_cast<Words>(magnitude + Traits::kLeast * 0x1p23F) & 0xffU;
    Words code = magnitude < Traits::kLeastNormal ? subnormal : normal;
    code = magnitude > Traits::kLargest ? Words{} + Traits::kLargestBits : code;
    if constexpr (Traits::kHasInfinity)
      code = reinterpret_cast<Integers>(bits) == kInfinity ? Words{} + 0x7cU : code;
    code |= reinterpret_cast<Words>(values) >> 24 & 0x80U;
    return reinterpret_cast<Integers>(bits) > kInfinity ? Words{} + 0x7fU : code;
  }

 private:
  using Traits = Float8Traits<kFractionBits>;
  using Integers = Vector<int32_t, Target::kBytes>;
  static constexpr int kInfinity = 0x7f800000;

  static Floats Widen(Words bytes) {
    const auto magnitude = reinterpret_cast<Integers>(bytes & 0x7fU);
    const Words normal = ((bytes & 0x7fU) << Traits::kShift) + Traits::kRebias;
    const auto subnormal =
        reinterpret_cast<Words>(__builtin_convertvector(magnitude, Floats) * Traits::kLeast);
    const Words finite = magnitude < 1 << kFractionBits ? subnormal : normal;
    // Past the infinity, or the largest number, a fraction makes a NaN.
    const Words beyond = normal | kInfinity;
    return reinterpret_cast<Floats>((magnitude > int{Traits::kLargestBits} ? beyond : finite) |
                                    (bytes & 0x80U) << 24);
  }
};

// The pair holds the even and the odd elements, which takes no shuffle.
template <typename Target>
struct Bfloat16Format {
  using Element = uint16_t;
  using Scalar = float;
  using Words = typename Lanes<Target>::Words;
  using Floats = typename Lanes<Target>::Floats;
  using Values = typename Lanes<Target>::Pair;

  static Values Decode(Words words) {
    return {reinterpret_cast<Floats>(words << 16), reinterpret_cast<Floats>(words & 0xffff0000U)};
  }

  static Values DecodeEvenAndOdd(Words words) { return Decode(words); }

  // As many float32 elements, in the order of Decode.
  static Values Arrange(Floats low, Floats high) {
    return {Lanes<Target>::template Alternate<0>(low, high),
            Lanes<Target>::template Alternate<1>(low, high)};
  }

  static Words Encode(Values values) {
    return Round(values.first) >> 16 | (Round(values.second) & 0xffff0000U);
  }

 private:
  static Words Round(Floats values) {
    const auto bits = reinterpret_cast<Words>(values);
    const auto is_nan = values != values;  // NOLINT(misc-redundant-expression)
    return is_nan ? Words{} + 0x7fffffffU : bits + 0x7fffU + (bits >> 16 & 1U);
  }
};

// The pair holds the first and the second half of the elements.
template <typename Target>
struct Float16Format {
  using Element = uint16_t;
  using Scalar = float;
  using L = Lanes<Target>;
  using Words = typename L::Words;
  using Values = typename L::Pair;

  static Values Decode(Words words) {
    return {Target::template Widen<0>(words), Target::template Widen<1>(words)};
  }

  static Values DecodeEvenAndOdd(Words words) {
    const Values halves = Decode(words);
    return {L::template Alternate<0>(halves.first, halves.second),
            L::template Alternate<1>(halves.first, halves.second)};
  }

  static Values Arrange(typename L::Floats low, typename L::Floats high) { return {low, high}; }

  static Words Encode(Values values) {
    return Target::Narrow(L::CanonicalNan(values.first), L::CanonicalNan(values.second));
  }
};

}  // namespace allfold::host

#endif  // ALLFOLD_KERNELS_HOST_VECTOR_FORMATS_H_
