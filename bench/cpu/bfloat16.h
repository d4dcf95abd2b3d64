// bfloat16 conversions for numbers that are not NaN.
#ifndef ALLFOLD_BENCH_CPU_BFLOAT16_H_
#define ALLFOLD_BENCH_CPU_BFLOAT16_H_

#include <bit>
#include <cstdint>

namespace allfold::bench {

constexpr float Widen(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

constexpr uint16_t Narrow(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

}  // namespace allfold::bench

#endif  // ALLFOLD_BENCH_CPU_BFLOAT16_H_
