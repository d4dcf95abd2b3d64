// One row of RMSNorm, in the steps of kernels/types.h, for any Target of vector_formats.h.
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
  static void Normalize(const Row& row) {
    const size_t bytes = row.hidden_size * sizeof(typename Format::Element);
    const float mean = SumSquares<Format>(row.values, bytes) / static_cast<float>(row.hidden_size);
    const float scale = 1.0F / __builtin_sqrtf(mean + row.epsilon);

    const Row local = row;  // Stores through std::byte would make the compiler reload `row`.
    size_t at = 0;
    for (; at + kBytes <= bytes; at += kBytes) {
      L::Store(Scale<Format>(L::Load(local.values + at), scale, L::Load(local.weight + at)),
               local.output + at);
    }
    if (at == bytes) return;
    Words values{};
    Words weight{};
    std::memcpy(&values, row.values + at, bytes - at);
    std::memcpy(&weight, row.weight + at, bytes - at);
    values = Scale<Format>(values, scale, weight);
    std::memcpy(row.output + at, &values, bytes - at);
  }

  template <typename Format>
  [[gnu::always_inline]] static Words Scale(Words value_words, float scale, Words weight_words) {
    const auto values = Format::Decode(value_words);
    const auto weight = Format::Decode(weight_words);
    if constexpr (sizeof(typename Format::Element) == 2) {
      return Format::Encode(
          {values.first * scale * weight.first, values.second * scale * weight.second});
    } else {
      return Format::Encode(values * scale * weight);
    }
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
