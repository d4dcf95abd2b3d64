// One row of RMSNorm, in the steps of kernels/norm.h, for any Target of vector_formats.h.
// Squares are never negative, so padding them with zeros changes no sum.
#ifndef ALLFOLD_KERNELS_HOST_VECTOR_RMS_NORM_H_
#define ALLFOLD_KERNELS_HOST_VECTOR_RMS_NORM_H_

#include "kernels/host/loops.h"
#include "kernels/host/vector_formats.h"

namespace allfold::host {

template <typename Target>
class VectorRmsNorm {
 public:
  static void Run(DType dtype, const Row& row) {
    if (dtype == DType::kFloat16) return Normalize<Float16Format<Target>>(row);
    if (dtype == DType::kBfloat16) return Normalize<Bfloat16Format<Target>>(row);
    Normalize<PlainFormat<Target, float>>(row);
  }

 private:
  using L = Lanes<Target>;
  using Floats = typename L::Floats;
  using Words = typename L::Words;
  static constexpr size_t kBytes = Target::kBytes;
  static constexpr size_t kPartBytes = 16;
  static constexpr size_t kStepBytes = L::kCount * kPartBytes;

  template <typename Format>
  static constexpr size_t kElementBytes = sizeof(typename Format::Element);

  // Calls step(first, count) for each vector of a row. The count is a constant but for the last.
  template <typename Format, typename Step>
  [[gnu::always_inline]] static void ForEachVector(size_t hidden_size, Step step) {
    constexpr size_t kCount = kBytes / kElementBytes<Format>;
    size_t first = 0;
    for (; first + kCount <= hidden_size; first += kCount) step(first, kCount);
    if (first < hidden_size) step(first, hidden_size - first);
  }

  // `count` elements of `size` bytes from element `first` on, and then zeros.
  template <typename V = Words>
  [[gnu::always_inline]] static V LoadSome(const std::byte* from, size_t size, size_t first,
                                           size_t count) {
    V value{};
    std::memcpy(&value, from + first * size, count * size);
    return value;
  }

  template <typename Format>
  [[gnu::flatten]] static void Normalize(const Row& row) {
    constexpr size_t kSize = kElementBytes<Format>;
    const float total = SumSquares<Format>(row.values, row.hidden_size * kSize);
    const float mean = total / static_cast<float>(row.hidden_size);
    const float factor = 1.0F / __builtin_sqrtf(mean + row.epsilon);

    const Row local = row;  // Stores through std::byte would make the compiler reload `row`.
    ForEachVector<Format>(local.hidden_size, [&](size_t first, size_t count) {
      const auto values = Format::Decode(LoadSome(local.values, kSize, first, count));
      const auto weight = Weights<Format>(local, first, count);
      const float offset = local.weight_offset;
      Words result;
      if constexpr (kSize == 2) {
        result = Format::Encode({values.first * factor * (offset + weight.first),
                                 values.second * factor * (offset + weight.second)});
      } else {
        result = Format::Encode(values * factor * (offset + weight));
      }
      std::memcpy(local.output + first * kSize, &result, count * kSize);
    });
    if (local.form.quantization != Quantization::kNone) Quantize<Format>(local);
  }

  template <typename Format>
  static typename Format::Values Weights(const Row& row, size_t first, size_t count) {
    if constexpr (kElementBytes<Format> == 2) {
      if (row.form.wide_weight) {
        const size_t low = count < L::kCount ? count : L::kCount;
        return Format::Arrange(
            LoadSome<Floats>(row.weight, sizeof(float), first, low),
            LoadSome<Floats>(row.weight, sizeof(float), first + low, count - low));
      }
    }
    return Format::Decode(LoadSome(row.weight, kElementBytes<Format>, first, count));
  }

  template <typename Format>
  static void Quantize(const Row& row) {
    constexpr size_t kSize = kElementBytes<Format>;
    const bool per_row = row.form.quantization == Quantization::kFp8PerRow;
    if (per_row) *row.scale = RowScale(Largest<Format>(row));
    const float scale = *row.scale;
    const float inverse = 1.0F / scale;
    ForEachVector<Format>(row.hidden_size, [&](size_t first, size_t count) {
      const Words words = LoadSome(row.output, kSize, first, count);
      Words codes;
      if constexpr (kSize == 2) {
        const auto values = Format::DecodeEvenAndOdd(words);
        codes = Code(values.first, per_row, scale, inverse) |
                Code(values.second, per_row, scale, inverse) << 8;
      } else {
        codes = Code(Format::Decode(words), per_row, scale, inverse);
      }
      using Packed = std::conditional_t<kSize == 2, uint16_t, uint8_t>;
      const auto packed = __builtin_convertvector(codes, Vector<Packed, kBytes / kSize>);
      std::memcpy(row.quantized_output + first, &packed, count);
    });
  }

  static Words Code(Floats values, bool divides, float scale, float inverse) {
    return Float8Format<Target, 3>::Round(divides ? values / scale : values * inverse);
  }

  // The bits of the output's largest magnitude.
  template <typename Format>
  static uint32_t Largest(const Row& row) {
    Words largest{};
    ForEachVector<Format>(row.hidden_size, [&](size_t first, size_t count) {
      const auto values = Format::Decode(LoadSome(row.output, kElementBytes<Format>, first, count));
      if constexpr (kElementBytes<Format> == 2) {
        largest = Larger(Larger(largest, values.first), values.second);
      } else {
        largest = Larger(largest, values);
      }
    });
    uint32_t bits = 0;
    for (size_t lane = 0; lane < L::kCount; ++lane)
      bits = largest[lane] > bits ? largest[lane] : bits;
    return bits;
  }

  static Words Larger(Words largest, Floats values) {
    const Words magnitudes = reinterpret_cast<Words>(values) & 0x7fffffffU;
    return magnitudes > largest ? magnitudes : largest;
  }

  template <typename Format>
  static float SumSquares(const std::byte* values, size_t bytes) {
    std::array<float, kMaxHiddenSize * sizeof(float) / kPartBytes> storage;
    float* const parts = storage.data();
    size_t count = 0;
    size_t at = 0;
    for (; at + kStepBytes <= bytes; at += kStepBytes, count += L::kCount) {
      L::Store(Parts<Format>(values + at), parts + count);
    }
    if (at < bytes || count == 0) {
      std::array<std::byte, kStepBytes> padded{};
      std::memcpy(padded.data(), values + at, bytes - at);
      L::Store(Parts<Format>(padded.data()), parts + count);
      count += L::kCount;
    }
    return AddAsTree(parts, count);
  }

  // One part in each lane. A part is four words, so four vectors are transposed.
  template <typename Format>
  [[gnu::flatten]] static Floats Parts(const std::byte* values) {
    const Words a = L::Load(values);
    const Words b = L::Load(values + kBytes);
    const Words c = L::Load(values + 2 * kBytes);
    const Words d = L::Load(values + 3 * kBytes);
    const Words even_low = L::template Alternate<0>(a, b);
    const Words even_high = L::template Alternate<0>(c, d);
    const Words odd_low = L::template Alternate<1>(a, b);
    const Words odd_high = L::template Alternate<1>(c, d);
    Floats sum = AddSquares<Format>(Floats{}, L::template Alternate<0>(even_low, even_high));
    sum = AddSquares<Format>(sum, L::template Alternate<0>(odd_low, odd_high));
    sum = AddSquares<Format>(sum, L::template Alternate<1>(even_low, even_high));
    return AddSquares<Format>(sum, L::template Alternate<1>(odd_low, odd_high));
  }

  template <typename Format>
  static Floats AddSquares(Floats sum, Words words) {
    if constexpr (sizeof(typename Format::Element) == 2) {
      const auto values = Format::DecodeEvenAndOdd(words);
      return (sum + values.first * values.first) + values.second * values.second;
    } else {
      const Floats values = Format::Decode(words);
      return sum + values * values;
    }
  }

  // `count` is a multiple of the lanes.
  static float AddAsTree(float* parts, size_t count) {
    while (count > L::kCount) {
      size_t sums = 0;
      for (size_t at = 0; at < count; at += 2 * L::kCount, sums += L::kCount) {
        const auto low = L::template Load<Floats>(parts + at);
        const bool paired = at + L::kCount < count;
        const auto high = paired ? L::template Load<Floats>(parts + at + L::kCount) : Floats{};
        L::Store(AddNeighbours(low, high), parts + sums);
      }
      count = sums;
    }
    auto sums = L::template Load<Floats>(parts);
    for (; count > 1; count /= 2) sums = AddNeighbours(sums, Floats{});
    return sums[0];
  }

  static Floats AddNeighbours(Floats low, Floats high) {
    return L::template Alternate<0>(low, high) + L::template Alternate<1>(low, high);
  }
};

}  // namespace allfold::host

#endif  // ALLFOLD_KERNELS_HOST_VECTOR_RMS_NORM_H_
