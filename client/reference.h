// What a reduction must give, in scalar code that shares nothing with the library. The command, the
// benchmarks and the tests all check against it. A type or an operator is one row of a table.
#ifndef ALLFOLD_CLIENT_REFERENCE_H_
#define ALLFOLD_CLIENT_REFERENCE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace allfold::reference {

// The numbers of these two are those of the C API, so a static_cast converts.
enum class Type : uint8_t {
  kInt8,
  kUint8,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBfloat16,
  kFloat8E4M3,
  kFloat8E5M2,
  kBool = 32,
  kInt16,
  kUint16,
};
enum class Op : uint8_t { kSum, kProd, kMax, kMin, kAvg, kAnd = 32, kOr, kXor };

std::vector<Type> Types();
std::vector<Op> Ops();
// Those that reduce the type.
std::vector<Op> OpsOf(Type type);

// How bits stand for a number. kFloat is IEEE 754's way, with infinities and NaNs. In kFiniteFloat
// the top exponent holds numbers too, but for one NaN of each sign.
enum class Kind : uint8_t { kSigned, kUnsigned, kBool, kFloat, kFiniteFloat };

struct Format {
  Type type;
  const char* name;
  Kind kind;
  int bits;
  int fraction_bits = 0;
  double limit = 0;  // Where it is not 0, numbers beyond it saturate.
};

// These throw for a value that has no row.
const Format& FormatOf(Type type);
const char* NameOf(Op op);

inline const char* NameOf(Type type) { return FormatOf(type).name; }
inline size_t SizeOf(Type type) { return FormatOf(type).bits / 8; }
inline bool IsFloat(Type type) { return FormatOf(type).fraction_bits > 0; }

// An element travels as the low bits of a word. Arrays need no alignment.
uint64_t GetBits(Type type, const void* array, size_t index);
void PutBits(Type type, uint64_t bits, void* array, size_t index);

// For float types. Decoding is exact. Encoding rounds to nearest even, and gives a NaN every bit
// but the sign.
double Decode(Type type, uint64_t bits);
uint64_t Encode(Type type, double value);

// Reduces one element of each rank, in rank order.
uint64_t ReduceElement(Type type, Op op, std::span<const uint64_t> inputs);

// A well-mixed function of its argument, the same on every platform: one step of SplitMix64.
uint64_t Mix(uint64_t value);

}  // namespace allfold::reference

#endif  // ALLFOLD_CLIENT_REFERENCE_H_
