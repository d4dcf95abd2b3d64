#include "cli/reference.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace allfold::cli {
namespace {

static_assert(std::endian::native == std::endian::little, "elements are the low bytes of a word");

struct Format {
  int bits;
  bool is_signed;
  int fraction_bits;  // 0 for an integer.
};

// In the order of allfold_dtype.
constexpr std::array<Format, 10> kFormats = {{
    {8, true, 0},
    {8, false, 0},
    {32, true, 0},
    {32, false, 0},
    {64, true, 0},
    {64, false, 0},
    {16, true, 10},
    {32, true, 23},
    {64, true, 52},
    {16, true, 7},
}};

// SplitMix64's output function, so any rank can work out any other's input.
uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

uint64_t Draw(uint64_t element, int rank) {
  return Mix(element + (uint64_t{0x9e3779b97f4a7c15} * (rank + 1)));
}

// Rounds to nearest even. `value` is not a NaN.
uint64_t Encode(double value, const Format& format) {
  if (format.bits == 64) return std::bit_cast<uint64_t>(value);
  const int bias = (1 << (format.bits - format.fraction_bits - 2)) - 1;
  const uint64_t sign = std::signbit(value) ? uint64_t{1} << (format.bits - 1) : 0;
  const int exponent = std::max(std::ilogb(value), 1 - bias);
  if (exponent > bias)
    return sign | (static_cast<uint64_t>((2 * bias) + 1) << format.fraction_bits);
  // The leading bit adds one to the exponent field, and so does a carry out of the rounding.
  const auto digits = static_cast<uint64_t>(
      std::nearbyint(std::ldexp(std::fabs(value), format.fraction_bits - exponent)));
  return sign | ((static_cast<uint64_t>(exponent + bias - 1) << format.fraction_bits) + digits);
}

// Every partial result of these fits bfloat16's eight digits and float16's range.
double ExactInput(const Problem& problem, uint64_t element, int rank) {
  const uint64_t random = Draw(element, rank);
  const double sign = (random & 1) != 0 ? -1 : 1;
  const bool is_product = problem.op == ALLFOLD_OP_PROD;
  const int contributors = std::min(problem.world_size, is_product ? 12 : 64);
  const bool contributes =
      static_cast<int>(((element >> 1) + rank) % problem.world_size) < contributors;
  if (is_product)
    return contributes ? std::ldexp(sign, static_cast<int>((random >> 1) % 3) - 1) : sign;
  if (!contributes) return 0;
  const auto magnitude = static_cast<double>(1 + ((random >> 1) % (256 / contributors)));
  // Without cancellation, an average's rounding errors stay small beside it.
  return problem.op == ALLFOLD_OP_AVG ? magnitude : sign * magnitude;
}

// Exact in `format`, finite and, for max and min, never zero.
double FloatInput(const Problem& problem, const Format& format, uint64_t element, int rank) {
  if (problem.any_order && problem.op != ALLFOLD_OP_MAX && problem.op != ALLFOLD_OP_MIN) {
    return ExactInput(problem, element, rank);
  }
  const uint64_t random = Draw(element, rank);
  const uint64_t exponents = problem.op == ALLFOLD_OP_PROD ? 2 : 8;
  const uint64_t exponent = 1023 - (exponents / 2) + ((random >> 1) % exponents);
  const uint64_t fraction = random >> (64 - format.fraction_bits) << (52 - format.fraction_bits);
  return std::bit_cast<double>((random << 63) | (exponent << 52) | fraction);
}

// Sign-extended or zero-extended from the format's width.
uint64_t Wrap(uint64_t value, const Format& format) {
  const int spare = 64 - format.bits;
  return format.is_signed ? static_cast<uint64_t>(static_cast<int64_t>(value << spare) >> spare)
                          : value << spare >> spare;
}

uint64_t IntegerInput(const Problem& problem, const Format& format, uint64_t element, int rank) {
  // Even factors would soon leave a product of zero.
  return Wrap(Draw(element, rank) | (problem.op == ALLFOLD_OP_PROD ? 1 : 0), format);
}

template <typename Accumulator>
uint64_t ReduceFloats(const Problem& problem, const Format& format, uint64_t element) {
  auto result = static_cast<Accumulator>(FloatInput(problem, format, element, 0));
  for (int rank = 1; rank < problem.world_size; ++rank) {
    const auto value = static_cast<Accumulator>(FloatInput(problem, format, element, rank));
    if (problem.op == ALLFOLD_OP_PROD) {
      result *= value;
    } else if (problem.op == ALLFOLD_OP_MAX) {
      result = std::max(result, value);
    } else if (problem.op == ALLFOLD_OP_MIN) {
      result = std::min(result, value);
    } else {
      result += value;
    }
  }
  if (problem.op == ALLFOLD_OP_AVG) result /= static_cast<Accumulator>(problem.world_size);
  return Encode(result, format);
}

uint64_t ReduceIntegers(const Problem& problem, const Format& format, uint64_t element) {
  uint64_t result = IntegerInput(problem, format, element, 0);
  for (int rank = 1; rank < problem.world_size; ++rank) {
    const uint64_t value = IntegerInput(problem, format, element, rank);
    if (problem.op == ALLFOLD_OP_PROD) {
      result *= value;
    } else if (problem.op == ALLFOLD_OP_MAX || problem.op == ALLFOLD_OP_MIN) {
      const bool greater = format.is_signed
                               ? static_cast<int64_t>(value) > static_cast<int64_t>(result)
                               : value > result;
      if (greater == (problem.op == ALLFOLD_OP_MAX)) result = value;
    } else {
      result += value;
    }
  }
  if (problem.op != ALLFOLD_OP_AVG) return result;
  result = Wrap(result, format);
  return format.is_signed ? static_cast<uint64_t>(static_cast<int64_t>(result) / problem.world_size)
                          : result / problem.world_size;
}

}  // namespace

Pattern MakePattern(const Problem& problem, int rank, size_t count) {
  const Format& format = kFormats.at(problem.dtype);
  const size_t size = format.bits / 8;
  Pattern pattern{size, std::vector<uint8_t>(count * size), std::vector<uint8_t>(count * size)};
  const bool is_float = format.fraction_bits > 0;
  for (size_t i = 0; i < count; ++i) {
    const uint64_t element = Mix(Mix(problem.seed) + i);
    uint64_t input = 0;
    uint64_t expected = 0;
    if (is_float) {
      input = Encode(FloatInput(problem, format, element, rank), format);
      expected = format.bits == 64 ? ReduceFloats<double>(problem, format, element)
                                   : ReduceFloats<float>(problem, format, element);
    } else {
      input = IntegerInput(problem, format, element, rank);
      expected = ReduceIntegers(problem, format, element);
    }
    std::memcpy(&pattern.input[i * size], &input, size);
    std::memcpy(&pattern.expected[i * size], &expected, size);
  }
  if (is_float && problem.any_order && problem.op == ALLFOLD_OP_AVG &&
      !std::has_single_bit(static_cast<unsigned>(problem.world_size))) {
    // NCCL rounds 1 / world_size, each term and each partial sum; the reference rounds once.
    pattern.tolerance = std::min(problem.world_size, 64) + 2;
  }
  return pattern;
}

uint64_t CountWrong(const Pattern& pattern, std::span<const uint8_t> actual) {
  if (std::equal(actual.begin(), actual.end(), pattern.expected.begin())) return 0;
  uint64_t wrong = 0;
  for (size_t offset = 0; offset < actual.size(); offset += pattern.element_size) {
    uint64_t got = 0;
    uint64_t expected = 0;
    std::memcpy(&got, &actual[offset], pattern.element_size);
    std::memcpy(&expected, &pattern.expected[offset], pattern.element_size);
    if (std::max(got, expected) - std::min(got, expected) > pattern.tolerance) ++wrong;
  }
  return wrong;
}

}  // namespace allfold::cli
