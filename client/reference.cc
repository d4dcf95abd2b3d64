#include "client/reference.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace allfold::reference {
namespace {

static_assert(std::endian::native == std::endian::little, "elements are the low bytes of a word");

constexpr std::array kFormats = {
    Format{Type::kInt8, "int8", Kind::kSigned, 8},
    Format{Type::kUint8, "uint8", Kind::kUnsigned, 8},
    Format{Type::kInt32, "int32", Kind::kSigned, 32},
    Format{Type::kUint32, "uint32", Kind::kUnsigned, 32},
    Format{Type::kInt64, "int64", Kind::kSigned, 64},
    Format{Type::kUint64, "uint64", Kind::kUnsigned, 64},
    Format{Type::kFloat16, "float16", Kind::kFloat, 16, 10},
    Format{Type::kFloat32, "float32", Kind::kFloat, 32, 23},
    Format{Type::kFloat64, "float64", Kind::kFloat, 64, 52},
    Format{Type::kBfloat16, "bfloat16", Kind::kFloat, 16, 7},
    Format{Type::kFloat8E4M3, "float8_e4m3", Kind::kFiniteFloat, 8, 3, 448},
    Format{Type::kFloat8E5M2, "float8_e5m2", Kind::kFloat, 8, 2, 57344},
    Format{Type::kBool, "bool", Kind::kBool, 8},
    Format{Type::kInt16, "int16", Kind::kSigned, 16},
    Format{Type::kUint16, "uint16", Kind::kUnsigned, 16},
};

// Holds every value of every integer type, and each sum of two.
using Integer = __int128;

struct Operator {
  Op op;
  const char* name;
  Integer (*on_integers)(Integer, Integer);
  double (*on_floats)(double, double) = nullptr;
};

// Propagates NaN, and orders -0 below +0.
double Least(double a, double b) {
  return std::isnan(a) || a < b || (a == b && std::signbit(a)) ? a : b;
}

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr std::array kOperators = {
    Operator{Op::kSum, "sum", kAdd, kAdd},
    Operator{Op::kProd, "prod",
             [](Integer a, Integer b) -> Integer {
               const uint64_t wrapped = static_cast<uint64_t>(a) * static_cast<uint64_t>(b);
               return wrapped;
             },
             [](double a, double b) { return a * b; }},
    Operator{Op::kMax, "max", [](Integer a, Integer b) { return std::max(a, b); },
             [](double a, double b) { return -Least(-a, -b); }},
    Operator{Op::kMin, "min", [](Integer a, Integer b) { return std::min(a, b); }, Least},
    Operator{Op::kAvg, "avg", kAdd, kAdd},
    Operator{Op::kAnd, "band", [](Integer a, Integer b) { return a & b; }},
    Operator{Op::kOr, "bor", [](Integer a, Integer b) { return a | b; }},
    Operator{Op::kXor, "bxor", [](Integer a, Integer b) { return a ^ b; }},
};

// Each row's place, by its number. Other numbers have one that is out of range.
template <const auto& kRows, auto kKey>
constexpr auto kPlaces = [] {
  std::array<uint8_t, 256> places{};
  places.fill(kRows.size());
  for (size_t i = 0; i < kRows.size(); ++i) places.at(static_cast<size_t>(kRows.at(i).*kKey)) = i;
  return places;
}();

const Operator& OperatorOf(Op op) {
  return kOperators.at(kPlaces<kOperators, &Operator::op>[static_cast<size_t>(op)]);
}

// Accumulates in rank order, and brings each partial result back to the accumulator's range or
// precision with `fit`.
template <typename Number>
Number Fold(std::span<const uint64_t> inputs, Op op, Number (*combine)(Number, Number), auto decode,
            auto fit) {
  Number result = decode(inputs.front());
  for (const uint64_t bits : inputs.subspan(1)) result = fit(combine(result, decode(bits)));
  return op == Op::kAvg ? fit(result / static_cast<Number>(inputs.size())) : result;
}

double PowerOfTwo(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

// Of the smallest normal number.
int LeastExponent(const Format& format) {
  return 2 - (1 << (format.bits - format.fraction_bits - 2));
}

uint64_t SignBit(const Format& format) { return uint64_t{1} << (format.bits - 1); }

}  // namespace

std::vector<Type> Types() {
  std::vector<Type> types(kFormats.size());
  std::ranges::transform(kFormats, types.begin(), &Format::type);
  return types;
}

std::vector<Op> Ops() { return OpsOf(Type::kInt8); }

std::vector<Op> OpsOf(Type type) {
  std::vector<Op> ops;
  for (const Operator& row : kOperators) {
    if (IsFloat(type) && row.on_floats == nullptr) continue;
    if (type != Type::kBool || row.op != Op::kAvg) ops.push_back(row.op);
  }
  return ops;
}

const Format& FormatOf(Type type) {
  return kFormats.at(kPlaces<kFormats, &Format::type>[static_cast<size_t>(type)]);
}

const char* NameOf(Op op) { return OperatorOf(op).name; }

uint64_t GetBits(Type type, const void* array, size_t index) {
  const auto* bytes = static_cast<const uint8_t*>(array) + (index * SizeOf(type));
  uint64_t bits = 0;
  for (size_t i = SizeOf(type); i > 0; --i) bits = (bits << 8) | bytes[i - 1];
  return bits;
}

void PutBits(Type type, uint64_t bits, void* array, size_t index) {
  std::memcpy(static_cast<uint8_t*>(array) + (index * SizeOf(type)), &bits, SizeOf(type));
}

// A float is a count of units in its last place, and an exponent that sets the unit.
double Decode(Type type, uint64_t bits) {
  const Format& format = FormatOf(type);
  if (format.bits == 64) return std::bit_cast<double>(bits);
  const int fraction = format.fraction_bits;
  const auto magnitude = static_cast<int>(bits & (SignBit(format) - 1));
  const bool finite = format.kind == Kind::kFiniteFloat;
  const auto infinity = static_cast<int>(SignBit(format) - (finite ? 1 : 1 << fraction));
  if (magnitude > infinity || (finite && magnitude == infinity)) return NAN;
  const int binade = std::max((magnitude >> fraction) - 1, 0);
  const double unit = PowerOfTwo(LeastExponent(format) + binade - fraction);
  const double value = magnitude == infinity ? INFINITY : (magnitude - (binade << fraction)) * unit;
  return std::copysign(value, 0.5 - static_cast<double>(bits & SignBit(format)));
}

uint64_t Encode(Type type, double value) {
  const Format& format = FormatOf(type);
  if (std::isnan(value)) return SignBit(format) - 1;
  if (format.bits == 64) return std::bit_cast<uint64_t>(value);
  const int least = LeastExponent(format);
  const bool saturates =
      format.limit != 0 && (std::isfinite(value) || format.kind == Kind::kFiniteFloat);
  const double magnitude =
      std::min(std::abs(value), saturates ? format.limit : PowerOfTwo(2 - least));
  const int exponent =
      std::max(static_cast<int>(std::bit_cast<uint64_t>(magnitude) >> 52) - 1023, least);
  // The leading bit adds one to the exponent field, and so does a carry out of the rounding.
  const auto units = std::lrint(magnitude * PowerOfTwo(format.fraction_bits - exponent));
  return (((exponent - least) << format.fraction_bits) + units) |
         (std::signbit(value) ? SignBit(format) : 0);
}

uint64_t ReduceElement(Type type, Op op, std::span<const uint64_t> inputs) {
  const Format& format = FormatOf(type);
  const Operator& row = OperatorOf(op);
  const int spare = 64 - format.bits;
  switch (format.kind) {
    case Kind::kSigned:
    case Kind::kUnsigned: {
      const auto wrap = [&](Integer value) -> Integer {
        const uint64_t high = static_cast<uint64_t>(value) << spare;
        if (format.kind == Kind::kSigned) return static_cast<int64_t>(high) >> spare;
        return high >> spare;
      };
      return static_cast<uint64_t>(Fold(inputs, op, row.on_integers, wrap, wrap)) << spare >> spare;
    }
    case Kind::kBool: {
      const auto truth = [](Integer value) -> Integer { return value != 0 ? 1 : 0; };
      return static_cast<uint64_t>(Fold(inputs, op, row.on_integers, truth, truth));
    }
    case Kind::kFloat:
    case Kind::kFiniteFloat: {
      // float64 has over twice float32's digits, so rounding to it first changes no result.
      const auto round = [&](double x) { return spare == 0 ? x : static_cast<float>(x); };
      const auto decode = [&](uint64_t bits) { return Decode(type, bits); };
      return Encode(type, Fold(inputs, op, row.on_floats, decode, round));
    }
  }
  __builtin_unreachable();
}

uint64_t Mix(uint64_t value) {
  value += 0x9e3779b97f4a7c15;
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

}  // namespace allfold::reference
