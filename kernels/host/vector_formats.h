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

  static Words Encode(Values values) {
    return Target::Narrow(L::CanonicalNan(values.first), L::CanonicalNan(values.second));
  }
};

}  // namespace allfold::host

#endif  // ALLFOLD_KERNELS_HOST_VECTOR_FORMATS_H_
