// The reference on whole arrays, the fused norm's, and data to test with. Like client/reference.h
// it shares nothing with the library. Arrays are in host memory and need no alignment.
#ifndef ALLFOLD_TESTS_SUPPORT_REFERENCE_H_
#define ALLFOLD_TESTS_SUPPORT_REFERENCE_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "client/reference.h"

namespace allfold::reference {

using Bytes = std::vector<uint8_t>;

// Element `index` of an array of a float type, exactly.
double Load(Type type, const void* array, size_t index);

// Rounds to nearest even into an array of a float type. A NaN gets every bit set but the sign.
void Store(Type type, double value, void* array, size_t index);

// Reduces the ranks' arrays, which have one size, in rank order.
Bytes Reduce(const std::vector<Bytes>& inputs, Type type, Op op);

enum class Quantization : uint8_t { kNone, kStatic, kPerRow };

struct NormOptions {
  // The form with this number. They repeat after kNormForms, and 0 is the plain one.
  static NormOptions Numbered(uint64_t number);

  bool has_residual = true;
  bool has_residual_output = true;
  bool float32_weight = false;
  float weight_offset = 0;
  Quantization quantization = Quantization::kNone;
  float scale = 1;  // The static one.
};

inline constexpr int kNormForms = 48;

struct Normed {
  Bytes output;
  Bytes residual;
  Bytes quantized{};
  Bytes scales{};  // The static one, or each row's.
};

// The steps of the fused RMSNorm that follow the sum, with the library's bits. A row is as wide as
// `weight`.
Normed AddRmsNorm(const Bytes& sum, const Bytes& residual, const Bytes& weight, Type type,
                  float epsilon, const NormOptions& options = {});

// The textbook RMSNorm of `rows`, in float64.
std::vector<double> RmsNormInFloat64(const Bytes& rows, const Bytes& weight, Type type,
                                     double epsilon);

// Integers are random bits in every flavour but kSpecial and kAllOnes.
enum class Flavour : uint8_t {
  kOrdinary,  // Finite, of magnitudes from 1/16 to 16, with full mantissas.
  kSpecial,   // Runs of zeros, subnormals, extremes, infinities, NaNs and ones, among random bits.
  kCancelling,  // Large values of opposite signs among small ones: the order decides the sum.
  kExact,       // Small powers of two: any order gives one result, at 1, 2, 4 or 8 ranks.
  kAllOnes,     // Every bit set.
  kPatterns,    // 65,536 16-bit elements hold each pattern; 4,096 bytes, each at each place of 16.
  kAmongOnes,   // 16,384 bytes hold each at each place of an 8-byte word whose other bits are set.
};

// One rank's input. A shorter array is a prefix of a longer one with the same other arguments.
Bytes Generate(Type type, size_t count, Flavour flavour, uint64_t seed, int rank = 0);

// The inputs of all ranks.
std::vector<Bytes> GenerateAll(Type type, size_t count, Flavour flavour, uint64_t seed,
                               int world_size);

// Empty if the arrays have the same bits; else the first wrong element and how many there are.
std::string Difference(const void* actual, const void* expected, size_t count, Type type);

}  // namespace allfold::reference

#endif  // ALLFOLD_TESTS_SUPPORT_REFERENCE_H_
