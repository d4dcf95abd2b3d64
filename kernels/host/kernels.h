// Arithmetic on the CPU. Results have the bits of the numerical contract on every instruction set,
// whatever the calling thread's rounding mode, flush-to-zero flags and exception masks.
#ifndef ALLFOLD_KERNELS_HOST_KERNELS_H_
#define ALLFOLD_KERNELS_HOST_KERNELS_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/norm.h"
#include "kernels/types.h"

namespace allfold::host {

inline constexpr size_t kMaxSources = 1024;

enum class Isa : uint8_t { kPortable, kAvx2, kAvx512, kNeon };

bool IsSupported(Isa isa);
Isa BestIsa();
const char* NameOf(Isa isa);

// Folds `bytes` of each source, in order, into `output` and into each of `copies`. Any of those
// may equal a source. What is written, and with no copies the sources, may be in other cores'
// caches.
void Reduce(Isa isa, DType dtype, ReduceOp op, std::span<const std::byte* const> sources,
            size_t bytes, std::byte* output, std::span<std::byte* const> copies = {});

// The steps of kernels/norm.h that follow the sum over ranks.
struct RmsNormRows {
  DType dtype = DType::kFloat32;
  size_t rows = 0;
  size_t hidden_size = 0;
  NormForm form;
  NormOperands operands;
  std::byte* values = nullptr;  // The sum on entry, and the normalised rows on return.
};
void AddRmsNorm(Isa isa, const RmsNormRows& rows);

// Does nothing to an integer type.
void FillWithNan(DType dtype, size_t bytes, std::byte* output);

}  // namespace allfold::host

#endif  // ALLFOLD_KERNELS_HOST_KERNELS_H_
