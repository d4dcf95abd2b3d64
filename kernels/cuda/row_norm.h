// The steps of kernels/norm.h that follow the sum, on one tile.
//
// A worker keeps its latest batch in registers, and reads the others back from where it wrote them.
// The norm's forms are predicates and one rare branch, so that they share their kernels.
#ifndef ALLFOLD_KERNELS_CUDA_ROW_NORM_H_
#define ALLFOLD_KERNELS_CUDA_ROW_NORM_H_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/row_sum.h"
#include "kernels/cuda/row_tile.h"
#include "kernels/norm.h"

namespace allfold::gpu {

// Every thread of the block makes one, and calls Prefetch and then Run.
template <typename Case>
class RowNorm {
 public:
  ALLFOLD_DEVICE RowNorm(const Args& args, Shared& shared, RowTile<Case>& tile)
      : args_(args),
        shared_(shared),
        tile_(tile),
        squares_(shared, {hidden_size(), args.norm.epsilon}, RowWarps(args),
                 args.row_cut.parts.value) {
    squares_.Prepare();
  }

  // Call once the previous kernel has finished.
  ALLFOLD_DEVICE void Prefetch() {
    Fetch(args_.norm.residual);
    if (!Case::kLoops) FetchWeights();
    if (args_.form.quantization == Quantization::kFp8Static) {
      // A case that loops has no register to spare, but it has a barrier on the way.
      if (!Case::kLoops) scale_ = *args_.norm.scales;
      if (Case::kLoops && ThreadIndex() == 0) shared_.static_scale = *args_.norm.scales;
    }
    squares_.AwaitOtherBlocks();
  }

  // sums.Get(values) sets the ranks' sums for the data of the tile's batch, or returns false. It
  // follows sums.Load() unless that is the batch that the tile was at.
  template <typename Sums>
  ALLFOLD_DEVICE void Run(Sums& sums) {
    tile_.Sweep(
        [&] {
          sums.Load();
          Fetch(args_.norm.residual);
        },
        [&] {
          Vec values[kBatch] = {};
          // This makes the row NaN in the cluster's other blocks too.
          if (!sums.Get(values)) values[0] = {kEmpty, kEmpty};
          tile_.ForWarps([&](int k, Place place) { AddResidual(k, place, values[k]); });
        });
    // Either is hidden by the wait. Earlier, a batch of weights would take registers from the sums.
    Case::kLoops ? FetchWeights() : WidenWeights(0);
    squares_.AwaitAll(tile_.rows());
    tile_.Sweep(
        [&] {
          Fetch(args_.norm.residual_output);
          FetchWeights();
        },
        [&] { tile_.ForWarps([&](int k, Place place) { Scale(k, place); }); });
    if (__builtin_expect(args_.form.quantization != Quantization::kNone, 0)) Quantize();
  }

 private:
  using Format = typename Case::Format;
  using Place = typename RowTile<Case>::Place;
  using Wide = typename Format::Wide;
  static constexpr int kBatch = Case::kBatch;
  static constexpr uint32_t kElementBytes = sizeof(Vec) / Wide::kCount;

  ALLFOLD_DEVICE bool has_wide_weight() const {
    return kElementBytes < sizeof(float) && args_.form.wide_weight;
  }
  ALLFOLD_DEVICE uint32_t hidden_size() const {
    return static_cast<uint32_t>(args_.row_bytes) / kElementBytes;
  }

  ALLFOLD_DEVICE void Fetch(const void* buffer) {
    // Adding -0 changes no number.
    constexpr uint64_t kSigns = kElementBytes == 2 ? 0x8000800080008000 : 0x8000000080000000;
    ALLFOLD_UNROLL
    for (Vec& value : values_) value = {kSigns, kSigns};
    tile_.ForData([&](int k, Place place) {
      if (buffer != nullptr) values_[k] = tile_.Get(buffer, place);
    });
  }

  ALLFOLD_DEVICE void FetchWeights() {
    const uint32_t shift = has_wide_weight() ? 1 : 0;
    const uint32_t bytes = static_cast<uint32_t>(args_.row_bytes) << shift;
    const Span<Case::kWhole> weight(static_cast<const char*>(args_.norm.weight), bytes);
    ALLFOLD_UNROLL
    for (auto& pair : weights_) pair = {};
    tile_.ForData([&](int k, Place place) {
      const uint32_t first = tile_.Column(place.index) << shift;
      weights_[k].at[0] = weight.Get(first);
      // Where latency counts, the same again costs less than a choice of registers would.
      if (kElementBytes < sizeof(float) && (!Case::kLoops || has_wide_weight()) &&
          (Case::kWhole || (first + 1) * sizeof(Vec) < bytes)) {
        weights_[k].at[1] = weight.Get(first + shift);
      }
    });
  }

  ALLFOLD_DEVICE void WidenWeights(int k) {
    factors_ = Format::Widen(weights_[k].at[0]);
    if (!Case::kLoops || __builtin_expect(has_wide_weight() || args_.form.offsets_weight, 0)) {
      if constexpr (kElementBytes < sizeof(float)) {
        if (has_wide_weight()) factors_ = BitCast<Wide>(weights_[k]);
      }
      ALLFOLD_UNROLL
      for (float& factor : factors_.at) {
        factor = BitCast<float>(Pinned(BitCast<uint32_t>(factor + args_.norm.weight_offset)));
      }
    }
  }

  ALLFOLD_DEVICE void AddResidual(int k, Place place, Vec sum) {
    values_[k] = SumOfTwo<Format>(sum, values_[k]);
    const Wide hidden = Format::Widen(values_[k]);
    float squares = hidden.at[0] * hidden.at[0];
    ALLFOLD_UNROLL
    for (int i = 1; i < Wide::kCount; ++i) squares += hidden.at[i] * hidden.at[i];
    squares_.Put(tile_.Warp(place.index), squares);
    if (place) tile_.Set(args_.norm.residual_output, place, values_[k]);
  }

  ALLFOLD_DEVICE void Scale(int k, Place place) {
    const float scale = squares_.Result(tile_.Row(place.index));
    if (Case::kLoops) WidenWeights(k);
    Wide values = Format::Widen(values_[k]);
    ALLFOLD_UNROLL
    for (int i = 0; i < Wide::kCount; ++i) values.at[i] = values.at[i] * scale * factors_.at[i];
    values_[k] = Format::Narrow(values);
    if (place) tile_.Set(args_.output, place, values_[k]);
  }

  // Padding is zero, or NaN in a row that is not finite anyway.
  ALLFOLD_DEVICE void Quantize() {
    const bool per_row = args_.form.quantization == Quantization::kFp8PerRow;
    const RowSum<Largest, !Case::kLoops> largest(shared_, {}, RowWarps(args_),
                                                 args_.row_cut.parts.value);
    const auto for_each = [&](auto action) {
      tile_.Sweep([&] { Fetch(args_.output); }, [&] { tile_.ForWarps(action); });
    };
    if (per_row) {
      for_each([&](int k, Place place) {
        const Wide values = Format::Widen(values_[k]);
        float magnitude = 0;
        ALLFOLD_UNROLL
        for (const float value : values.at) {
          magnitude =
              Largest::Combine(magnitude, BitCast<float>(BitCast<uint32_t>(value) & 0x7fffffff));
        }
        largest.Put(tile_.Warp(place.index), magnitude);
      });
      largest.AwaitAll(tile_.rows());
    }
    for_each([&](int k, Place place) {
      float scale = Case::kLoops ? shared_.static_scale : scale_;
      if (per_row) {
        scale = largest.Result(tile_.Row(place.index));
        if (tile_.Column(place.index) == 0) args_.norm.scales[tile_.BufferRow(place.index)] = scale;
      }
      const float inverse = 1.0F / scale;
      Wide values = Format::Widen(values_[k]);
      ALLFOLD_UNROLL
      for (float& value : values.at) {
        // Corrected by its remainder, the product with a rounded inverse is the rounded quotient,
        // but for numbers so small that FP8 makes them zero either way. A zero would lose its sign.
        const float product = value * inverse;
        const float quotient = fmaf(fmaf(-product, scale, value), inverse, product);
        value = per_row && value != 0 ? quotient : product;
      }
      if (place) StoreCodes(place, ToFloat8(values));
    });
  }

  // In the first bytes.
  static ALLFOLD_DEVICE uint64_t ToFloat8(const Wide& values) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    Elements<uint16_t, 4> pairs{};
    ALLFOLD_UNROLL
    for (int i = 0; i < Wide::kCount; i += 2) {
      pairs.at[i / 2] = PackFloat8(values.at[i], values.at[i + 1]);
    }
    return BitCast<uint64_t>(pairs);
#else
    Float8<3>::Wide padded{};
    ALLFOLD_UNROLL
    for (int i = 0; i < Wide::kCount; ++i) padded.at[i] = values.at[i];
    return Float8<3>::Narrow(padded).lo;
#endif
  }

  ALLFOLD_DEVICE void StoreCodes(Place place, uint64_t codes) const {
    char* const address =
        static_cast<char*>(args_.norm.quantized_output) + tile_.Offset(place) / kElementBytes;
    if constexpr (Case::kWhole) {
      using Word = std::conditional_t<Wide::kCount == 8, uint64_t, uint32_t>;
      *reinterpret_cast<Word*>(address) = static_cast<Word>(codes);
    } else {
      StoreBytes(address, Min(tile_.BytesFrom(place), sizeof(Vec)) / kElementBytes, {codes, 0});
    }
  }

  const Args& args_;
  Shared& shared_;
  RowTile<Case>& tile_;
  RowSum<Squares, !Case::kLoops> squares_;
  Vec values_[kBatch] = {};  // The residual, then the hidden values, then the output.
  Elements<Vec, 2> weights_[kBatch] = {};
  Wide factors_ = {};  // One vector's weights, as they are used.
  float scale_ = 0;
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_ROW_NORM_H_
