// Which rows a block of the fused norm handles: some whole ones, or one part of one.
//
// A tile numbers its vectors row after row, with each row padded to whole warps, so a warp is
// always within one row. It depends only on values that all ranks agree on.
#ifndef ALLFOLD_KERNELS_CUDA_ROW_TILE_H_
#define ALLFOLD_KERNELS_CUDA_ROW_TILE_H_

#include <cstdint>

#include "kernels/cuda/case.h"
#include "kernels/cuda/span.h"

namespace allfold::gpu {

ALLFOLD_DEVICE uint32_t RowVectors(const Args& args) {
  return (static_cast<uint32_t>(args.row_bytes) + 15) / 16;
}
ALLFOLD_DEVICE uint32_t RowWarps(const Args& args) {
  return (RowVectors(args) + kWarpSize - 1) / kWarpSize;
}

// One thread's view of it, which is at one batch of a worker's at a time. Where those vectors lie
// is worked out once, and for the first batch before the previous kernel has finished. Only a case
// that loops has tiles of several rows.
template <typename Case>
class RowTile {
 public:
  // A vector's offset in a buffer, in bytes, if it is no padding.
  struct Place {
    static constexpr uint32_t kNowhere = ~uint32_t{0};
    ALLFOLD_DEVICE explicit operator bool() const { return offset != kNowhere; }

    uint32_t index;
    uint32_t offset;
  };

  // Of a kernel on the lanes, whose buffers are below 4 GiB.
  ALLFOLD_DEVICE explicit RowTile(const Args& args) : args_(args) {
    const RowCut& cut = args.row_cut;
    const uint32_t group = cut.parts.Divide(BlockIndex());
    first_row_ = Case::kLoops ? group * cut.rows : group;
    rows_ = Case::kLoops ? Least(cut.rows, args.cut.rounds - first_row_) : 1;
    start_ = (BlockIndex() - group * cut.parts.value) * piece();
    size_ = (rows_ - 1) * piece() + Least(piece(), RowWarps(args) * kWarpSize - start_);
    Seek(WorkerIndex());
  }

  // One whole row.
  ALLFOLD_DEVICE RowTile(const Args& args, uint64_t row)
      : args_(args), base_row_(row), size_(piece()) {
    Seek(WorkerIndex());
  }

  ALLFOLD_DEVICE uint32_t rows() const { return rows_; }
  ALLFOLD_DEVICE uint32_t size() const { return size_; }

  ALLFOLD_DEVICE Place Find(uint32_t index) const {
    const uint32_t offset = (first_row_ + Row(index)) * row_bytes() + Column(index) * 16;
    const bool is_data = index < size_ && Column(index) < RowVectors(args_);
    return {index, Pinned(is_data ? offset : Place::kNowhere)};
  }
  ALLFOLD_DEVICE Place operator[](int k) const { return {held_ + k * Stride(), offsets_[k]}; }

  // In the tile, and in the buffers.
  ALLFOLD_DEVICE uint32_t Row(uint32_t index) const {
    return Case::kLoops ? args_.row_cut.piece.Divide(index) : 0;
  }
  ALLFOLD_DEVICE uint64_t BufferRow(uint32_t index) const {
    return base_row_ + (first_row_ + Row(index));
  }
  // In vectors, from the start of the whole row.
  ALLFOLD_DEVICE uint32_t Column(uint32_t index) const {
    return start_ + index - Row(index) * piece();
  }
  // Among the warps of all the tile's rows, whole.
  ALLFOLD_DEVICE uint32_t Warp(uint32_t index) const { return (start_ + index) / kWarpSize; }
  ALLFOLD_DEVICE uint64_t Offset(Place place) const {
    return base_row_ * row_bytes() + place.offset;
  }
  ALLFOLD_DEVICE uint32_t BytesFrom(Place place) const {
    return row_bytes() - Column(place.index) * 16;
  }

  ALLFOLD_DEVICE Vec Get(const void* buffer, Place place) const { return At(buffer, place).Get(0); }
  ALLFOLD_DEVICE void Set(void* buffer, Place place, Vec value) const {
    At(buffer, place).Set(0, value);
  }

  // These call action(k, its place) for the batch: for its data, or for whole warps of the tile.
  template <typename Action>
  ALLFOLD_DEVICE void ForData(Action action) const {
    ALLFOLD_UNROLL
    for (int k = 0; k < Case::kBatch; ++k) {
      if ((*this)[k]) action(k, (*this)[k]);
    }
  }
  template <typename Action>
  ALLFOLD_DEVICE void ForWarps(Action action) const {
    ALLFOLD_UNROLL
    for (int k = 0; k < Case::kBatch; ++k) {
      if (k == 0 || (*this)[k].index < size_) action(k, (*this)[k]);
    }
  }

  // Calls use() at each of this worker's batches, and first load() at all but the one that it is
  // at, which comes first. So what is in registers is not loaded again, and at decoding sizes that
  // is all.
  template <typename Load, typename Use>
  ALLFOLD_DEVICE void Sweep(Load load, Use use) {
    if (held_ >= size_) return;
    ALLFOLD_NO_UNROLL
    for (const uint32_t first = held_;; load()) {
      use();
      if (!Case::kLoops) break;
      const uint32_t after = held_ + Case::kBatch * Stride();
      const uint32_t next = after < size_ ? after : WorkerIndex();
      if (next == first) break;
      Seek(next);
    }
  }

  ALLFOLD_DEVICE void Rewind() { Seek(Pinned(WorkerIndex())); }

 private:
  // Between the vectors of a batch. In a mailbox that is a constant.
  static ALLFOLD_DEVICE uint32_t Stride() {
    return requires { Case::kIsLocal; } ? ThreadCount() - kWarpSize : Case::kWorkers;
  }
  static ALLFOLD_DEVICE uint32_t Least(uint32_t a, uint32_t b) { return a < b ? a : b; }
  ALLFOLD_DEVICE uint32_t piece() const { return args_.row_cut.piece.value; }
  ALLFOLD_DEVICE uint32_t row_bytes() const { return static_cast<uint32_t>(args_.row_bytes); }
  ALLFOLD_DEVICE Span<Case::kWhole> At(const void* buffer, Place place) const {
    return {static_cast<const char*>(buffer) + Offset(place), BytesFrom(place)};
  }

  ALLFOLD_DEVICE void Seek(uint32_t index) {
    held_ = index;
    ALLFOLD_UNROLL
    for (int k = 0; k < Case::kBatch; ++k) {
      // The speakers' index is just below 2^32, and must not wrap round into the tile.
      offsets_[k] = Find(k == 0 || IsWorker() ? index + k * Stride() : index).offset;
    }
  }

  const Args& args_;
  uint64_t base_row_ = 0;  // Offsets count from this row of the buffers.
  uint32_t first_row_ = 0;
  uint32_t rows_ = 1;
  uint32_t start_ = 0;
  uint32_t size_;
  uint32_t held_;
  uint32_t offsets_[Case::kBatch];
};

// Has the block fill its tile of every output with NaN.
ALLFOLD_DEVICE_COLD void PoisonRows(const Args& args) {
  const RowTile<General> tile(args);
  const uint32_t shift = args.dtype == DType::kFloat32 ? 2 : 1;
  ALLFOLD_NO_UNROLL
  for (uint32_t byte = ThreadIndex(); byte < tile.size() * sizeof(Vec); byte += ThreadCount()) {
    const auto place = tile.Find(byte / sizeof(Vec));
    if (!place || byte % sizeof(Vec) >= tile.BytesFrom(place)) continue;
    const uint32_t at = place.offset + byte % sizeof(Vec);
    const auto fill = [](void* buffer, uint32_t offset) {
      static_cast<uint8_t*>(buffer)[offset] = 0xff;
    };
    fill(args.output, at);
    fill(args.norm.residual_output, at);
    if (args.form.quantization != Quantization::kNone)
      fill(args.norm.quantized_output, at >> shift);
    if (args.form.quantization == Quantization::kFp8PerRow && tile.Column(place.index) == 0) {
      args.norm.scales[tile.BufferRow(place.index)] = CanonicalNan<float>();
    }
  }
}

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_ROW_TILE_H_
