// What a CPU rank does to a call's outputs, whichever way the data came.
#ifndef ALLFOLD_CORE_BACKENDS_HOST_OUTPUTS_H_
#define ALLFOLD_CORE_BACKENDS_HOST_OUTPUTS_H_

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

#include "core/call/call.h"
#include "kernels/host/kernels.h"

namespace allfold::host {

// The same `bytes` at `offset` of what each rank has for this one.
struct Piece {
  std::span<const std::byte* const> sources;
  size_t offset;
  size_t bytes;
};

inline void Copy(const std::byte* from, size_t bytes, std::byte* to) {
  if (bytes != 0 && from != to) std::memcpy(to, from, bytes);
}

// Sets the senders' parts side by side. A piece may begin and end in the middle of a row.
inline void SetSideBySide(const Call& call, const Piece& piece) {
  const size_t row_bytes = RowBytes(call.shape, static_cast<int>(piece.sources.size()));
  const auto senders =
      call.shape.traits().from_root ? piece.sources.subspan(call.shape.root, 1) : piece.sources;
  auto* const output = static_cast<std::byte*>(call.output);
  size_t row = piece.offset / row_bytes;
  size_t column = piece.offset % row_bytes;
  for (size_t done = 0; done < piece.bytes; ++row, column = 0) {
    const size_t bytes = std::min(row_bytes - column, piece.bytes - done);
    for (size_t sender = 0; sender < senders.size(); ++sender) {
      Copy(senders[sender] + done, bytes,
           output + (row * senders.size() + sender) * row_bytes + column);
    }
    done += bytes;
  }
}

// The epilogue of the fused norm, once the output holds the sum.
inline void Normalize(Isa isa, const Call& call) {
  AddRmsNorm(isa, {.dtype = call.shape.dtype,
                   .rows = call.shape.count / call.shape.columns,
                   .hidden_size = call.shape.columns,
                   .form = call.shape.norm,
                   .operands = call.norm,
                   .values = static_cast<std::byte*>(call.output)});
}

// For a call that has failed.
inline void FillOutputsWithNan(const Call& call, int world_size) {
  ForEachOutput(call, world_size, [](void* output, size_t bytes, DType dtype) {
    FillWithNan(dtype, bytes, static_cast<std::byte*>(output));
  });
}

}  // namespace allfold::host

#endif  // ALLFOLD_CORE_BACKENDS_HOST_OUTPUTS_H_
