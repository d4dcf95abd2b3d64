#include "tests/support/reference.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <limits>
#include <type_traits>

namespace allfold::reference {
namespace {

static_assert(std::endian::native == std::endian::little);

template <typename T>
T Get(const void* array, size_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(array) + (index * sizeof(T)), sizeof(T));
  return value;
}

template <typename T>
void Put(T value, void* array, size_t index) {
  std::memcpy(static_cast<char*>(array) + (index * sizeof(T)), &value, sizeof(T));
}

void PutBits(size_t size, uint64_t bits, void* array, size_t index) {
  if (size == 1) Put(static_cast<uint8_t>(bits), array, index);
  if (size == 2) Put(static_cast<uint16_t>(bits), array, index);
  if (size == 4) Put(static_cast<uint32_t>(bits), array, index);
  if (size == 8) Put(bits, array, index);
}

double PowerOfTwo(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

int MantissaBits(Type type) {
  if (type == Type::kFloat16) return 10;
  if (type == Type::kBfloat16) return 7;
  return type == Type::kFloat32 ? 23 : 52;
}

// A 16-bit float, as a count of units in its last place and the exponent that sets the unit.
class Narrow {
 public:
  explicit Narrow(Type type)
      : mantissa_(MantissaBits(type)),
        least_exponent_(2 - (1 << (14 - mantissa_))),
        infinity_(0x8000 - (1 << mantissa_)) {}

  double Decode(uint16_t bits) const {
    const int magnitude = bits & 0x7fff;
    if (magnitude > infinity_) return std::numeric_limits<double>::quiet_NaN();
    const int binade = std::max((magnitude >> mantissa_) - 1, 0);
    const int units = magnitude - (binade << mantissa_);
    const double value = magnitude == infinity_
                             ? std::numeric_limits<double>::infinity()
                             : units * PowerOfTwo(least_exponent_ + binade - mantissa_);
    return std::copysign(value, 0.5 - (bits >> 15));
  }

  uint16_t Encode(double value) const {
    const double magnitude = std::min(std::abs(value), PowerOfTwo(2 - least_exponent_));
    const int exponent = std::max(static_cast<int>(std::bit_cast<uint64_t>(magnitude) >> 52) - 1023,
                                  least_exponent_);
    const auto units = static_cast<int>(std::rint(magnitude * PowerOfTwo(mantissa_ - exponent)));
    return static_cast<uint16_t>((((exponent - least_exponent_) << mantissa_) + units) |
                                 (std::signbit(value) ? 0x8000 : 0));
  }

 private:
  int mantissa_;
  int least_exponent_;
  int infinity_;
};

template <typename T>
T Combine(T a, T b, Op op) {
  if (op == Op::kMax || op == Op::kMin) {
    bool less = a < b;
    if constexpr (std::is_floating_point_v<T>) {
      if (std::isnan(a) || std::isnan(b)) return std::numeric_limits<T>::quiet_NaN();
      if (a == b) less = std::signbit(a);
    }
    return less == (op == Op::kMin) ? a : b;
  }
  using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  return static_cast<T>(op == Op::kProd ? static_cast<Wide>(a) * static_cast<Wide>(b)
                                        : static_cast<Wide>(a) + static_cast<Wide>(b));
}

// T is the accumulator.
template <typename T>
Bytes ReduceAs(const std::vector<Bytes>& inputs, Type type, Op op) {
  const auto load = [&](const Bytes& input, size_t i) {
    if constexpr (std::is_integral_v<T>) {
      return Get<T>(input.data(), i);
    } else {
      return static_cast<T>(Load(type, input.data(), i));
    }
  };
  using Divisor = std::conditional_t<sizeof(T) == 1, int, T>;
  Bytes output(inputs[0].size());
  const size_t count = output.size() / SizeOf(type);
  for (size_t i = 0; i < count; ++i) {
    T value = load(inputs[0], i);
    for (size_t rank = 1; rank < inputs.size(); ++rank) {
      value = Combine(value, load(inputs[rank], i), op);
    }
    if (op == Op::kAvg) value = static_cast<T>(value / static_cast<Divisor>(inputs.size()));
    if constexpr (std::is_integral_v<T>) {
      Put(value, output.data(), i);
    } else {
      Store(type, value, output.data(), i);
    }
  }
  return output;
}

float LoadFloat(Type type, const Bytes& array, size_t index) {
  return static_cast<float>(Load(type, array.data(), index));
}

float TreeSum(const float* parts, size_t count) {
  return count == 1 ? parts[0]
                    : TreeSum(parts, count / 2) + TreeSum(parts + (count / 2), count / 2);
}

uint64_t SpecialBits(Type type, uint64_t choice) {
  const uint64_t sign = uint64_t{1} << ((8 * SizeOf(type)) - 1);
  const uint64_t least_normal = IsFloat(type) ? uint64_t{1} << MantissaBits(type) : 2;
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
  if (flavour == Flavour::kExact) return sign * PowerOfTwo(static_cast<int>((own >> 1) & 3) - 1);
  const auto mantissa = [](uint64_t bits) {
    return 1 + (static_cast<double>(bits >> 12) / 0x1p52);
  };
  const double ordinary = sign * mantissa(own) * PowerOfTwo(static_cast<int>((own >> 1) & 7) - 4);
  if (flavour != Flavour::kCancelling) return ordinary;
  const uint64_t role = ((shared & 0xff) + static_cast<uint64_t>(rank)) % 3;
  if (role == 2) return ordinary / 1024;
  return (role == 0 ? 16384 : -16384) * mantissa(shared);
}

}  // namespace

size_t SizeOf(Type type) {
  static constexpr std::array<size_t, kTypeCount> kSizes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return kSizes.at(static_cast<size_t>(type));
}

bool IsFloat(Type type) { return type >= Type::kFloat16; }

const char* NameOf(Type type) {
  static constexpr std::array kNames = {"int8",   "uint8",   "int32",   "uint32",  "int64",
                                        "uint64", "float16", "float32", "float64", "bfloat16"};
  return kNames.at(static_cast<size_t>(type));
}

const char* NameOf(Op op) {
  static constexpr std::array kNames = {"sum", "prod", "max", "min", "avg"};
  return kNames.at(static_cast<size_t>(op));
}

double Load(Type type, const void* array, size_t index) {
  if (type == Type::kFloat64) return Get<double>(array, index);
  if (type == Type::kFloat32) return Get<float>(array, index);
  return Narrow(type).Decode(Get<uint16_t>(array, index));
}

void Store(Type type, double value, void* array, size_t index) {
  if (std::isnan(value)) {
    PutBits(SizeOf(type), ~uint64_t{0} >> (65 - (8 * SizeOf(type))), array, index);
  } else if (type == Type::kFloat64) {
    Put(value, array, index);
  } else if (type == Type::kFloat32) {
    Put(static_cast<float>(value), array, index);
  } else {
    Put(Narrow(type).Encode(value), array, index);
  }
}

Bytes Reduce(const std::vector<Bytes>& inputs, Type type, Op op) {
  switch (type) {
    case Type::kInt8:
      return ReduceAs<int8_t>(inputs, type, op);
    case Type::kUint8:
      return ReduceAs<uint8_t>(inputs, type, op);
    case Type::kInt32:
      return ReduceAs<int32_t>(inputs, type, op);
    case Type::kUint32:
      return ReduceAs<uint32_t>(inputs, type, op);
    case Type::kInt64:
      return ReduceAs<int64_t>(inputs, type, op);
    case Type::kUint64:
      return ReduceAs<uint64_t>(inputs, type, op);
    case Type::kFloat64:
      return ReduceAs<double>(inputs, type, op);
    default:
      return ReduceAs<float>(inputs, type, op);
  }
}

Normed AddRmsNorm(const Bytes& sum, const Bytes& residual, const Bytes& weight, Type type,
                  float epsilon) {
  const size_t size = SizeOf(type);
  const size_t width = weight.size() / size;
  Normed result{.output = Bytes(sum.size()), .residual = Reduce({sum, residual}, type, Op::kSum)};
  for (size_t row = 0; row < sum.size() / size; row += width) {
    std::vector<float> parts(std::bit_ceil((weight.size() + 15) / 16), 0.0F);
    for (size_t i = 0; i < width; ++i) {
      const float h = LoadFloat(type, result.residual, row + i);
      parts[i * size / 16] += h * h;
    }
    const float total = TreeSum(parts.data(), parts.size());
    const float scale = 1.0F / std::sqrt((total / static_cast<float>(width)) + epsilon);
    for (size_t i = 0; i < width; ++i) {
      const float scaled = LoadFloat(type, result.residual, row + i) * scale;
      Store(type, scaled * LoadFloat(type, weight, i), result.output.data(), row + i);
    }
  }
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

uint64_t Mix(uint64_t value) {
  value += 0x9e3779b97f4a7c15;
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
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
      bits = (i * (own_key | 1)) + (own_key >> 32);
    } else if (flavour == Flavour::kSpecial) {
      // Each 16 bytes are random bits, one special value, or several. Ranks agree on which, so
      // that special values meet each other.
      const uint64_t run = i * size / 16;
      const uint64_t kind = Mix(shared_key - run) % 3;
      if (kind != 0) bits = SpecialBits(type, kind == 1 ? Mix(own_key - run) : bits);
    } else if (IsFloat(type)) {
      const uint64_t shared = flavour == Flavour::kCancelling ? Mix(shared_key + i) : 0;
      Store(type, FloatValue(flavour, bits, shared, rank), data.data(), i);
      continue;
    }
    PutBits(size, bits, data.data(), i);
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
  const auto bits = [size](const void* array, size_t index) {
    uint64_t value = 0;
    std::memcpy(&value, static_cast<const char*>(array) + (index * size), size);
    return value;
  };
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
