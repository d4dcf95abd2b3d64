#include "kernels/host/kernels.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cfenv>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/reference.h"

namespace allfold::host {
namespace {

using reference::Bytes;
using reference::Flavour;
using reference::Op;
using reference::Type;

constexpr uint8_t kPoison = 0xa5;

// The floating-point mode that would do most harm.
class HostileMode {
 public:
  HostileMode() {
    std::fegetenv(&saved_);
    std::feclearexcept(FE_ALL_EXCEPT);
    std::fesetround(FE_UPWARD);
#ifdef __x86_64__
    constexpr unsigned kFlushSubnormals = 0x8040;
    constexpr unsigned kMaskInvalidAndOverflow = 0x480;
    __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() | kFlushSubnormals) &
                           ~kMaskInvalidAndOverflow);
#elif defined(__aarch64__)
    // Flushes subnormals, replaces each NaN by the default one, and uses Arm's other float16.
    constexpr uint64_t kHarmful = 0x07080000;
    asm volatile("msr fpcr, %0" : : "r"(Current() | kHarmful) : "memory");
#endif
    mode_ = Current();
  }
  ~HostileMode() {
    EXPECT_EQ(Current(), mode_) << "the caller's mode was not restored";
    std::fesetenv(&saved_);
  }

 private:
  static unsigned Current() {
#ifdef __x86_64__
    return __builtin_ia32_stmxcsr();
#elif defined(__aarch64__)
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
#else
    return std::fegetround();
#endif
  }

  std::fenv_t saved_{};
  unsigned mode_ = 0;
};

// An array that is aligned to its element only, between poisoned margins.
class Guarded {
 public:
  Guarded(const Bytes& contents, Type type)
      : type_(type),
        margin_(128 + reference::SizeOf(type)),
        storage_(contents.size() + 2 * margin_, kPoison) {
    std::copy(contents.begin(), contents.end(), storage_.data() + margin_);
  }

  std::byte* data() { return reinterpret_cast<std::byte*>(storage_.data() + margin_); }

  std::string DifferenceFrom(const Bytes& expected) const {
    return reference::Difference(storage_.data(), Guarded(expected, type_).storage_.data(),
                                 storage_.size() / reference::SizeOf(type_), type_);
  }

 private:
  Type type_;
  size_t margin_;
  Bytes storage_;
};

class KernelsTest : public testing::TestWithParam<Isa> {
 protected:
  void SetUp() override {
    if (!IsSupported(GetParam())) GTEST_SKIP() << "this CPU lacks " << NameOf(GetParam());
  }

  void CheckReduce(const std::vector<Bytes>& inputs, Type type, Op op) {
    const size_t bytes = inputs[0].size();
    SCOPED_TRACE(testing::Message() << NameOf(op) << " of " << inputs.size() << " x " << bytes
                                    << " bytes of " << NameOf(type));
    const Bytes expected = reference::Reduce(inputs, type, op);
    std::vector<Guarded> arrays;
    std::vector<const std::byte*> sources;
    arrays.reserve(inputs.size());
    sources.reserve(inputs.size());
    for (const Bytes& input : inputs) sources.push_back(arrays.emplace_back(input, type).data());
    const auto reduce = [&](std::byte* output, const std::vector<std::byte*>& copies) {
      Reduce(GetParam(), static_cast<DType>(type), static_cast<ReduceOp>(op), sources, bytes,
             output, copies);
    };

    Guarded output(Bytes(bytes, kPoison), type);
    Guarded copy = output;
    reduce(output.data(), {});
    {
      const HostileMode mode;
      reduce(copy.data(), {arrays.front().data(), arrays.back().data()});
    }
    EXPECT_EQ(output.DifferenceFrom(expected), "");
    EXPECT_EQ(arrays.back().DifferenceFrom(expected), "") << "in place, in a hostile mode";
    EXPECT_EQ(arrays.front().DifferenceFrom(expected), "") << "the other copy";
    EXPECT_EQ(copy.DifferenceFrom(expected), "") << "beside the copies";
  }

  void CheckRmsNorm(Type type, size_t width, Flavour flavour, bool in_place, uint64_t form = 0) {
    SCOPED_TRACE(testing::Message()
                 << "rows of " << width << " " << NameOf(type) << ", form " << form);
    constexpr size_t kRows = 3;
    constexpr float kEpsilon = 1e-5F;
    const auto options = reference::NormOptions::Numbered(form);
    const Type weight_type = options.float32_weight ? Type::kFloat32 : type;
    const Bytes sum = reference::Reduce(
        {reference::Generate(type, kRows * width, flavour, width, 0)}, type, Op::kSum);
    const Bytes residual = reference::Generate(type, kRows * width, flavour, width, 1);
    const Bytes weight = reference::Generate(weight_type, width, flavour, width, 2);
    const reference::Normed expected =
        reference::AddRmsNorm(sum, residual, weight, type, kEpsilon, options);

    const bool per_row = options.quantization == reference::Quantization::kPerRow;
    Guarded values(sum, type);
    Guarded weights(weight, weight_type);
    Guarded residual_input(residual, type);
    Guarded separate(Bytes(sum.size(), kPoison), type);
    Guarded quantized(Bytes(expected.quantized.size(), kPoison), Type::kFloat8E4M3);
    Guarded scales(per_row ? Bytes(expected.scales.size(), kPoison) : expected.scales,
                   Type::kFloat32);
    Guarded& residual_output = in_place ? residual_input : separate;
    {
      std::optional<HostileMode> mode;
      if (in_place) mode.emplace();
      AddRmsNorm(GetParam(),
                 {static_cast<DType>(type),
                  kRows,
                  width,
                  {options.has_residual, weight_type != type, options.weight_offset != 0,
                   static_cast<Quantization>(options.quantization)},
                  {options.has_residual ? residual_input.data() : nullptr, weights.data(),
                   options.has_residual_output ? residual_output.data() : nullptr, kEpsilon,
                   options.weight_offset != 0 ? options.weight_offset : -0.0F, quantized.data(),
                   reinterpret_cast<float*>(scales.data())},
                  values.data()});
    }
    EXPECT_EQ(values.DifferenceFrom(expected.output), "");
    EXPECT_EQ(options.has_residual_output ? residual_output.DifferenceFrom(expected.residual)
                                          : residual_input.DifferenceFrom(residual),
              "");
    EXPECT_EQ(quantized.DifferenceFrom(expected.quantized), "");
    EXPECT_EQ(scales.DifferenceFrom(expected.scales), "");
  }
};

TEST_P(KernelsTest, ReducesEveryTypeWithEveryOperator) {
  uint64_t seed = 0;
  for (const Type type : reference::Types()) {
    for (const Op op : reference::OpsOf(type)) {
      for (const int sources : {1, 2, 3, 8, 64}) {
        for (const Flavour flavour :
             {Flavour::kOrdinary, Flavour::kSpecial, Flavour::kCancelling}) {
          const size_t count = (sources <= 3 ? 2000 : 128) + reference::Mix(++seed) % 128;
          CheckReduce(reference::GenerateAll(type, count, flavour, seed, sources), type, op);
          if (HasFailure()) return;
        }
      }
    }
  }
}

// The divisor of an average is then beyond an 8-bit type.
TEST_P(KernelsTest, ReducesTheMostSources) {
  for (const Type type : {Type::kInt8, Type::kUint8, Type::kInt16, Type::kBfloat16}) {
    for (const int sources : {65, 128, 257, static_cast<int>(kMaxSources)}) {
      CheckReduce(reference::GenerateAll(type, 141, Flavour::kOrdinary, sources, sources), type,
                  Op::kAvg);
    }
  }
}

TEST_P(KernelsTest, ReducesEveryShortLength) {
  for (const Type type : {Type::kInt8, Type::kBfloat16, Type::kFloat64}) {
    for (size_t count = 0; count <= 260 && !HasFailure(); ++count) {
      CheckReduce(reference::GenerateAll(type, count, Flavour::kOrdinary, count, 3), type,
                  Op::kAvg);
    }
  }
}

TEST_P(KernelsTest, ReducesEvery16BitPattern) {
  for (const Type type : {Type::kFloat16, Type::kBfloat16}) {
    for (const int sources : {1, 2, 3}) {
      const auto inputs = reference::GenerateAll(type, 65536, Flavour::kPatterns, 7, sources);
      for (const Op op : reference::OpsOf(type)) CheckReduce(inputs, type, op);
    }
  }
}

TEST_P(KernelsTest, ReducesEveryPairOfBytes) {
  std::vector<Bytes> inputs(2, Bytes(65536));
  for (size_t i = 0; i < 65536; ++i)
    std::tie(inputs[0][i], inputs[1][i]) = std::pair(i % 256, i / 256);
  for (const Type type : {Type::kFloat8E4M3, Type::kFloat8E5M2, Type::kBool}) {
    for (const Op op : reference::OpsOf(type)) CheckReduce(inputs, type, op);
  }
}

// The values are those of the OCP's specification of the two formats.
TEST_P(KernelsTest, Float8RoundsOnceAndSaturates) {
  const auto sum = [&](DType dtype, const Bytes& terms) {
    std::vector<const std::byte*> sources;
    for (const uint8_t& term : terms) sources.push_back(reinterpret_cast<const std::byte*>(&term));
    std::byte result{};
    Reduce(GetParam(), dtype, ReduceOp::kSum, sources, 1, &result);
    return static_cast<int>(result);
  };
  EXPECT_EQ(sum(DType::kFloat8E4M3, {0x58, 0x38, 0x38}),
            0x59);  // 16 + 1 + 1, where 17 would round down.
  EXPECT_EQ(sum(DType::kFloat8E4M3, {0x7e, 0x7e, 0xfe}), 0x7e);  // 448 + 448 - 448
  EXPECT_EQ(sum(DType::kFloat8E4M3, {0xfe, 0xfe}), 0xfe);
  EXPECT_EQ(sum(DType::kFloat8E4M3, {0xff, 0x38}), 0x7f);
  EXPECT_EQ(sum(DType::kFloat8E5M2, {0x7b, 0x7b}), 0x7b);
  EXPECT_EQ(sum(DType::kFloat8E5M2, {0xfc, 0x7b}), 0xfc);
  EXPECT_EQ(sum(DType::kFloat8E5M2, {0xfc, 0x7c}), 0x7f);
  EXPECT_EQ(sum(DType::kFloat8E5M2, {0x03, 0x01}), 0x04);
}

TEST_P(KernelsTest, NormalisesRows) {
  for (const Type type : {Type::kFloat16, Type::kBfloat16, Type::kFloat32}) {
    for (size_t width = 1; width <= 260 && !HasFailure(); ++width) {
      CheckRmsNorm(type, width, Flavour::kOrdinary, width % 2 == 0);
      if (width < 40) CheckRmsNorm(type, width, Flavour::kSpecial, true);
    }
    for (const size_t width : {576, 1032, 1440, 4096, 5120, 12289, 32767, 32768}) {
      CheckRmsNorm(type, width, Flavour::kOrdinary, false);
    }
  }
}

TEST_P(KernelsTest, NormalisesInEveryForm) {
  for (const Type type : {Type::kFloat16, Type::kBfloat16, Type::kFloat32}) {
    for (uint64_t form = 0; form < reference::kNormForms && !HasFailure(); ++form) {
      CheckRmsNorm(type, 1 + form, Flavour::kSpecial, true, form);
      CheckRmsNorm(type, 1 + form % 5, Flavour::kSpecial, false, form);
      CheckRmsNorm(type, 500 + form, Flavour::kOrdinary, form % 5 < 2, form);
    }
  }
}

#ifdef __aarch64__
constexpr std::array kIsas = {Isa::kPortable, Isa::kNeon};
#else
constexpr std::array kIsas = {Isa::kPortable, Isa::kAvx2, Isa::kAvx512};
#endif

INSTANTIATE_TEST_SUITE_P(Isa, KernelsTest, testing::ValuesIn(kIsas),
                         [](const auto& info) { return NameOf(info.param); });

TEST(FillWithNanTest, FillsFloatsAndLeavesIntegers) {
  for (const Type type : reference::Types()) {
    Bytes expected(5 * reference::SizeOf(type), 1);
    Guarded output(expected, type);
    FillWithNan(static_cast<DType>(type), expected.size(), output.data());
    for (size_t i = 0; i < 5 && reference::IsFloat(type); ++i) {
      reference::Store(type, __builtin_nan(""), expected.data(), i);
    }
    EXPECT_EQ(output.DifferenceFrom(expected), "") << NameOf(type);
  }
}

}  // namespace
}  // namespace allfold::host
