#include "core/call/arguments.h"

#include <gtest/gtest.h>

#include <cmath>

#include "core/base/test_errors.h"

namespace allfold {
namespace {

constexpr int kRank = 1;
constexpr int kWorldSize = 4;

// The checks never touch the memory.
void* At(int64_t offset) { return reinterpret_cast<void*>(0x100000 + offset); }

Call Vector(Collective collective, int64_t input, int64_t output, uint64_t count = 4) {
  return {
      .shape = {.collective = collective, .dtype = DType::kFloat32, .root = kRank, .count = count},
      .input = At(input),
      .output = At(output)};
}

// Two rows of two elements: 16 bytes, and 8 of weights.
Call Norm(int input, int residual, int weight, int output, int residual_output) {
  return {
      .shape = MatrixShape(Collective::kAllReduceRmsNorm, DType::kFloat32, 2, 2, kWorldSize),
      .input = At(input),
      .output = At(output),
      .norm = {
          .residual = At(residual), .weight = At(weight), .residual_output = At(residual_output)}};
}

testing::AssertionResult Refused(const Call& call, const char* text) {
  return Throws(ErrorCode::kInvalidArgument, text, [&] { CheckCall(call, kRank, kWorldSize); });
}

TEST(Arguments, EveryRelativePlacementOfTwoBuffers) {
  struct Case {
    Collective collective;
    int input_size, output_size, in_place;  // The last is the output's offset from the input.
  };
  for (const Case& rule :
       {Case{Collective::kAllReduce, 16, 16, 0}, Case{Collective::kBroadcast, 16, 16, 0},
        Case{Collective::kAllGather, 16, 64, -16}, Case{Collective::kReduceScatter, 64, 16, 16},
        Case{Collective::kAllToAllTranspose, 16, 16, 1000}, Case{Collective::kReduce, 16, 16, 0},
        Case{Collective::kGather, 16, 64, -16}, Case{Collective::kScatter, 64, 16, 16},
        Case{Collective::kAllToAll, 64, 64, 1000}}) {
    for (int offset = -80; offset <= 80; offset += 4) {
      const bool apart = offset >= rule.input_size || offset <= -rule.output_size;
      EXPECT_EQ(static_cast<bool>(Refused(Vector(rule.collective, 0, offset), "overlap")),
                !apart && offset != rule.in_place)
          << CollectiveName(rule.collective) << " at " << offset;
    }
  }
}

TEST(Arguments, TheNormWorksInPlaceOnlyAsDocumented) {
  for (const Call& call : {Norm(0, 16, 32, 40, 56), Norm(0, 16, 32, 0, 16), Norm(0, 0, 0, 16, 32),
                           Norm(0, 16, 32, 40, 0)}) {
    EXPECT_EQ(CheckCall(call, kRank, kWorldSize).count, 5U);
  }
  EXPECT_TRUE(Refused(Norm(0, 16, 32, 16, 56), "residual and output overlap"));
  EXPECT_TRUE(Refused(Norm(0, 16, 32, 0, 0), "residual_output and output overlap"));
  EXPECT_TRUE(Refused(Norm(0, 32, 48, 56, 4), "input and residual_output overlap"));
  EXPECT_TRUE(Refused(Norm(0, 16, 32, 32, 56), "weight and output overlap"));
  EXPECT_TRUE(Refused(Norm(0, 16, 32, 40, 40), "residual_output and output overlap"));
  EXPECT_TRUE(Refused(Norm(0, 0, 32, 0, 56), "residual and output overlap"));
  EXPECT_TRUE(Refused(Norm(0, 16, 32, 4, 56), "overlap"));
}

TEST(Arguments, TheNormsOtherFormsHaveTheirOwnSizesAndAlignments) {
  // Rows of 16 bytes in all, a weight of 16, codes of 8, and two scales.
  const auto make = [](int weight, int quantized, int scales) {
    Call call = Norm(0, 0, weight, 0, 16);
    call.shape = MatrixShape(Collective::kAllReduceRmsNorm, DType::kFloat16, 2, 4, kWorldSize);
    call.shape.norm = {false, true, false, Quantization::kFp8PerRow};
    call.norm.residual = nullptr;
    call.norm.quantized_output = At(quantized);
    call.norm.scales = static_cast<float*>(At(scales));
    return call;
  };
  EXPECT_EQ(CheckCall(make(32, 49, 60), kRank, kWorldSize).count, 6U);
  EXPECT_TRUE(Refused(make(34, 51, 60), "weight is not aligned to its element size, 4"));
  EXPECT_TRUE(Refused(make(32, 49, 62), "scales is not aligned"));
  EXPECT_TRUE(Refused(make(32, 47, 60), "weight and quantized_output overlap"));
  EXPECT_TRUE(Refused(make(32, 67, 60), "scales and quantized_output overlap"));
  EXPECT_TRUE(Refused(make(32, 0, 60), "quantized_output and output overlap"));
  EXPECT_TRUE(Refused(make(16, 49, 60), "weight and residual_output overlap"));
  EXPECT_TRUE(Refused(make(32, -0x100000, 60), "quantized_output is NULL"));
  EXPECT_TRUE(Refused(make(32, 49, -0x100000), "scales is NULL"));
  EXPECT_TRUE(Refused(make(32, 49, 32), "weight and scales overlap"));
  Call call = make(32, 49, 32);
  call.shape.norm.quantization = Quantization::kFp8Static;
  call.norm.residual_output = nullptr;
  EXPECT_EQ(CheckCall(call, kRank, kWorldSize).count, 5U);
  call.norm.weight_offset = NAN;
  EXPECT_TRUE(Refused(call, "weight_offset"));
  call = make(32, 49, 60);
  call.shape.norm.quantization = Quantization::kNone;
  EXPECT_TRUE(Refused(call, "no quantization"));
}

TEST(Arguments, Pointers) {
  EXPECT_TRUE(Refused(Vector(Collective::kAllReduce, 2, 64), "input is not aligned"));
  EXPECT_TRUE(Refused(Vector(Collective::kAllReduce, 0, 65), "output is not aligned"));
  EXPECT_TRUE(Refused(Vector(Collective::kAllReduce, -0x100000, 0), "input is NULL"));
  EXPECT_TRUE(Refused(Vector(Collective::kAllReduce, 0, -0x100008), "end of the address space"));
  EXPECT_TRUE(Refused(Norm(0, 16, -0x100000, 40, 56), "weight is NULL"));
  EXPECT_EQ(CheckCall(Vector(Collective::kAllReduce, -0x100000, 1, 0), kRank, kWorldSize).count,
            0U);
}

TEST(Arguments, Counts) {
  constexpr uint64_t kLimit = uint64_t{1} << 46;
  EXPECT_NO_THROW(CheckCall(Vector(Collective::kAllReduce, 0, 0, kLimit - 1), kRank, kWorldSize));
  for (const uint64_t count : {kLimit, uint64_t{1} << 62, UINT64_MAX}) {
    EXPECT_TRUE(Refused(Vector(Collective::kAllReduce, 0, 0, count), "overflows"));
  }
  EXPECT_TRUE(Refused(Vector(Collective::kAllGather, 0, 0, kLimit / 4), "overflows"));
  EXPECT_TRUE(Refused(Vector(Collective::kReduceScatter, 0, 0, uint64_t{1} << 60), "overflows"));
}

TEST(Arguments, Matrices) {
  const auto refused = [](Collective collective, uint64_t rows, uint64_t columns,
                          const char* text) {
    return Throws(ErrorCode::kInvalidArgument, text,
                  [&] { MatrixShape(collective, DType::kFloat16, rows, columns, kWorldSize); });
  };
  EXPECT_TRUE(refused(Collective::kAllToAllTranspose, 6, 0, "does not divide"));
  EXPECT_TRUE(
      refused(Collective::kAllToAllTranspose, uint64_t{1} << 32, uint64_t{1} << 32, "overflows"));
  EXPECT_TRUE(refused(Collective::kAllReduceRmsNorm, 1, 0, "hidden_size"));
  EXPECT_TRUE(refused(Collective::kAllReduceRmsNorm, 1, 32769, "hidden_size"));
  EXPECT_EQ(MatrixShape(Collective::kAllReduceRmsNorm, DType::kFloat16, 3, 32768, kWorldSize).count,
            98304U);
}

TEST(Arguments, RootEpsilonAndTheNormsType) {
  for (const int root : {-1, kWorldSize}) {
    Call call = Vector(Collective::kBroadcast, 0, 0);
    call.shape.root = root;
    EXPECT_TRUE(Refused(call, "root"));
  }
  for (const float epsilon : {-1e-6F, NAN, INFINITY}) {
    Call call = Norm(0, 16, 32, 40, 56);
    call.norm.epsilon = epsilon;
    EXPECT_TRUE(Refused(call, "epsilon"));
  }
  for (const DType dtype : {DType::kInt32, DType::kFloat64}) {
    Call call = Norm(0, 160, 320, 400, 560);
    call.shape.dtype = dtype;
    EXPECT_TRUE(Refused(call, "dtype"));
  }
}

}  // namespace
}  // namespace allfold
