// A user's buffer, read and written a vector at a time.
#ifndef ALLFOLD_KERNELS_CUDA_SPAN_H_
#define ALLFOLD_KERNELS_CUDA_SPAN_H_

#include <cstdint>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/machine.h"

namespace allfold::gpu {

constexpr uint64_t Min(uint64_t a, uint64_t b) { return a < b ? a : b; }
constexpr uint64_t DivideUp(uint64_t a, uint64_t b) { return (a + b - 1) / b; }
constexpr uint64_t VectorsIn(uint64_t bytes) { return DivideUp(bytes, sizeof(Vec)); }

constexpr uint8_t ByteOf(Vec value, uint32_t index) {
  return static_cast<uint8_t>((index < 8 ? value.lo : value.hi) >> (index % 8 * 8));
}

// The first `size` bytes of a vector at any address. The rest is zero.
ALLFOLD_DEVICE_COLD Vec LoadBytes(const char* address, uint32_t size) {
  Vec value{};
  ALLFOLD_UNROLL
  for (uint32_t i = 0; i < sizeof(Vec); ++i) {
    const uint64_t byte = i < size ? static_cast<uint8_t>(address[i]) : 0;
    (i < 8 ? value.lo : value.hi) |= byte << (i % 8 * 8);
  }
  return value;
}

ALLFOLD_DEVICE_COLD void StoreBytes(char* address, uint32_t size, Vec value) {
  ALLFOLD_UNROLL
  for (uint32_t i = 0; i < sizeof(Vec); ++i) {
    if (i < size) address[i] = static_cast<char>(ByteOf(value, i));
  }
}

// With kWhole, the buffer is known to be aligned and to hold whole vectors only.
template <bool kWhole>
class Span {
 public:
  ALLFOLD_DEVICE Span(const char* data, uint64_t bytes)
      : data_(const_cast<char*>(data)), bytes_(bytes) {}

  // The part that starts at a vector.
  ALLFOLD_DEVICE Span From(uint64_t index) const {
    return {data_ + index * sizeof(Vec), bytes_ - index * sizeof(Vec)};
  }

  // The same, with the address worked out here and now: before the dependency wait, it is free.
  ALLFOLD_DEVICE Span Now() const { return {Pinned(data_), bytes_}; }

  ALLFOLD_DEVICE Vec Get(uint32_t index) const {
    const Span at = From(index);
    if (at.StartsWhole()) return Load(reinterpret_cast<const Vec*>(at.data_));
    return LoadBytes(at.data_, Min(at.bytes_, sizeof(Vec)));
  }

  ALLFOLD_DEVICE void Set(uint32_t index, Vec value) const {
    const Span at = From(index);
    if (at.StartsWhole()) {
      Store(reinterpret_cast<Vec*>(at.data_), value);
    } else {
      StoreBytes(at.data_, Min(at.bytes_, sizeof(Vec)), value);
    }
  }

  // Has the block fill the first vectors with what is a NaN in every float type.
  ALLFOLD_DEVICE void Poison(uint32_t vectors) const {
    ALLFOLD_NO_UNROLL
    for (uint32_t i = ThreadIndex(); i < vectors; i += ThreadCount()) Set(i, {kEmpty, kEmpty});
  }

 private:
  ALLFOLD_DEVICE bool StartsWhole() const {
    return kWhole ||
           (reinterpret_cast<uintptr_t>(data_) % sizeof(Vec) == 0 && bytes_ >= sizeof(Vec));
  }

  char* data_;
  uint64_t bytes_;
};

}  // namespace allfold::gpu

#endif  // ALLFOLD_KERNELS_CUDA_SPAN_H_
