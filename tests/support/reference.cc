#include "tests/support/reference.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>

namespace allfold::reference {
namespace {

float LoadFloat(Type type, const Bytes& array, size_t index) {
  return static_cast<float>(Load(type, array.data(), index));
}

float TreeSum(const float* parts, size_t count) {
  return count == 1 ? parts[0]
                    : TreeSum(parts, count / 2) + TreeSum(parts + (count / 2), count / 2);
}

void Quantize(Type type, size_t width, const NormOptions& options, Normed& result) {
  const size_t count = result.output.size() / SizeOf(type);
  const bool per_row = options.quantization == Quantization::kPerRow;
  result.quantized.resize(count);
  result.scales.resize((per_row ? count / width : 1) * sizeof(float));
  if (!per_row) Store(Type::kFloat32, options.scale, result.scales.data(), 0);
  for (size_t row = 0; row < count; row += width) {
    float scale = 1.0F / 229376;
    for (size_t i = row; i < row + width && per_row && !std::isnan(scale); ++i) {
      const float value = LoadFloat(type, result.output, i);
      scale = std::isfinite(value) ? std::max(scale, std::abs(value) / 448) : NAN;
    }
    if (per_row) Store(Type::kFloat32, scale, result.scales.data(), row / width);
    for (size_t i = row; i < row + width; ++i) {
      const float value = LoadFloat(type, result.output, i);
      Store(Type::kFloat8E4M3, per_row ? value / scale : value * (1 / options.scale),
            result.quantized.data(), i);
    }
  }
}

uint64_t SpecialBits(Type type, uint64_t choice) {
  const uint64_t sign = uint64_t{1} << ((8 * SizeOf(type)) - 1);
  const uint64_t least_normal = IsFloat(type) ? uint64_t{1} << FormatOf(type).fraction_bits : 2;
  const uint64_t infinity = sign - least_normal;
  const std::array<uint64_t, 12> magnitudes = {0,
                                               0,
                                               1,
                                               least_normal - 1,
                                               least_normal,
                                               (infinity >> 1) & infinity,
                                               infinity,
                                               infinity - 1,
                                               infinity + 1,
                                               sign - 1,
                                               sign - 1,
                                               sign - 2};
  return magnitudes.at((choice >> 1) % magnitudes.size()) | ((choice & 1) * sign);
}

// `shared` is random, but the same on all ranks.
double FloatValue(Flavour flavour, uint64_t own, uint64_t shared, int rank) {
  const double sign = 1 - (2 * static_cast<double>(own & 1));
  if (flavour == Flavour::kExact) return sign * (1 << ((own >> 1) & 3)) / 2;
  const auto mantissa = [](uint64_t bits) {
    return 1 + (static_cast<double>(bits >> 12) / 0x1p52);
  };
  const double ordinary = sign * mantissa(own) * (1 << ((own >> 1) & 7)) / 16;
  if (flavour != Flavour::kCancelling) return ordinary;
  const uint64_t role = ((shared & 0xff) + static_cast<uint64_t>(rank)) % 3;
  if (role == 2) return ordinary / 1024;
  return (role == 0 ? 16384 : -16384) * mantissa(shared);
}

}  // namespace

double Load(Type type, const void* array, size_t index) {
  return Decode(type, GetBits(type, array, index));
}

void Store(Type type, double value, void* array, size_t index) {
  PutBits(type, Encode(type, value), array, index);
}

Bytes Reduce(const std::vector<Bytes>& inputs, Type type, Op op) {
  Bytes output(inputs[0].size());
  std::vector<uint64_t> elements(inputs.size());
  for (size_t i = 0, count = output.size() / SizeOf(type); i < count; ++i) {
    for (size_t r = 0; r < inputs.size(); ++r) elements[r] = GetBits(type, inputs[r].data(), i);
    PutBits(type, ReduceElement(type, op, elements), output.data(), i);
  }
  return output;
}

NormOptions NormOptions::Numbered(uint64_t number) {
  return {.has_residual = (number & 1) == 0,
          .has_residual_output = (number & 2) == 0,
          .float32_weight = (number & 4) != 0,
          .weight_offset = (number & 8) != 0 ? 1.0F : 0.0F,
          .quantization = static_cast<Quantization>(number % 3),
          .scale = 0.03F};  // The largest ordinary outputs saturate, and the least are subnormal.
}

Normed AddRmsNorm(const Bytes& sum, const Bytes& residual, const Bytes& weight, Type type,
                  float epsilon, const NormOptions& options) {
  const size_t size = SizeOf(type);
  const Type weight_type = options.float32_weight ? Type::kFloat32 : type;
  const size_t width = weight.size() / SizeOf(weight_type);
  Normed result{.output = Bytes(sum.size()),
                .residual = options.has_residual ? Reduce({sum, residual}, type, Op::kSum) : sum};
  for (size_t row = 0; row < sum.size() / size; row += width) {
    std::vector<float> parts(std::bit_ceil((width * size + 15) / 16), 0.0F);
    for (size_t i = 0; i < width; ++i) {
      const float h = LoadFloat(type, result.residual, row + i);
      parts[i * size / 16] += h * h;
    }
    const float total = TreeSum(parts.data(), parts.size());
    const float scale = 1.0F / std::sqrt((total / static_cast<float>(width)) + epsilon);
    for (size_t i = 0; i < width; ++i) {
      const float scaled = LoadFloat(type, result.residual, row + i) * scale;
      float factor = LoadFloat(weight_type, weight, i);
      if (options.weight_offset != 0) factor += options.weight_offset;
      Store(type, scaled * factor, result.output.data(), row + i);
    }
  }
  if (options.quantization != Quantization::kNone) Quantize(type, width, options, result);
  return result;
}

std::vector<double> RmsNormInFloat64(const Bytes& rows, const Bytes& weight, Type type,
                                     double epsilon) {
  const size_t width = weight.size() / SizeOf(type);
  std::vector<double> output(rows.size() / SizeOf(type));
  for (size_t row = 0; row < output.size(); row += width) {
    double squares = 0;
    for (size_t i = 0; i < width; ++i) squares += std::pow(Load(type, rows.data(), row + i), 2);
    const double root = std::sqrt((squares / static_cast<double>(width)) + epsilon);
    for (size_t i = 0; i < width; ++i) {
      output[row + i] = Load(type, rows.data(), row + i) / root * Load(type, weight.data(), i);
    }
  }
  return output;
}

Bytes Generate(Type type, size_t count, Flavour flavour, uint64_t seed, int rank) {
  const size_t size = SizeOf(type);
  const uint64_t shared_key = Mix(seed);
  const uint64_t own_key = Mix(shared_key + static_cast<uint64_t>(rank));
  Bytes data(count * size, 0xff);
  if (flavour == Flavour::kAllOnes) return data;
  for (size_t i = 0; i < count; ++i) {
    uint64_t bits = Mix(own_key + i);
    if (flavour == Flavour::kPatterns) {
      // The second term moves the bytes on by one place of a vector after every 256.
      bits = ((i + (size == 1 ? i / 256 : 0)) * (own_key | 1)) + (own_key >> 32);
    } else if (flavour == Flavour::kAmongOnes) {
      bits = i % 8 == i / 2048 % 8 ? i / 8 : ~uint64_t{0};
    } else if (flavour == Flavour::kSpecial) {
      // Each 16 bytes are random bits, one special value, or several. Ranks agree on which, so
      // that special values meet each other.
      const uint64_t run = i * size / 16;
      const uint64_t kind = Mix(shared_key - run) % 3;
      if (kind != 0) bits = SpecialBits(type, kind == 1 ? Mix(own_key - run) : bits);
    } else if (type == Type::kBool) {
      bits = (bits & 1) * (bits >> 56);  // Random bits would nearly always be true.
    } else if (IsFloat(type)) {
      const uint64_t shared = flavour == Flavour::kCancelling ? Mix(shared_key + i) : 0;
      Store(type, FloatValue(flavour, bits, shared, rank), data.data(), i);
      continue;
    }
    PutBits(type, bits, data.data(), i);
  }
  return data;
}

std::vector<Bytes> GenerateAll(Type type, size_t count, Flavour flavour, uint64_t seed,
                               int world_size) {
  std::vector<Bytes> inputs;
  inputs.reserve(static_cast<size_t>(world_size));
  for (int rank = 0; rank < world_size; ++rank) {
    inputs.push_back(Generate(type, count, flavour, seed, rank));
  }
  return inputs;
}

std::string Difference(const void* actual, const void* expected, size_t count, Type type) {
  const size_t size = SizeOf(type);
  if (count == 0 || std::memcmp(actual, expected, count * size) == 0) return "";
  const auto bits = [type](const void* array, size_t i) { return GetBits(type, array, i); };
  size_t first = 0;
  size_t last = 0;
  size_t wrong = 0;
  for (size_t i = 0; i < count; ++i) {
    if (bits(actual, i) == bits(expected, i)) continue;
    if (wrong++ == 0) first = i;
    last = i;
  }
  std::array<char, 160> text{};
  std::snprintf(text.data(), text.size(),
                "element %zu is 0x%lx, not 0x%lx (%zu of %zu are wrong, the last at %zu)", first,
                bits(actual, first), bits(expected, first), wrong, count, last);
  return text.data();
}

}  // namespace allfold::reference
