#include "core/call/signature.h"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <set>
#include <vector>

namespace allfold {
namespace {

Shape Gather(int32_t type, uint64_t bytes) {
  Shape shape = {.collective = Collective::kAllGather};
  EXPECT_TRUE(SetType(type, shape));
  shape.count = bytes / SizeOf(shape.dtype);
  return shape;
}

// Each letter is a rank's call, and '?' one that is not known.
int Blamed(std::string_view letters, int rank) {
  std::vector<std::optional<Signature>> calls;
  for (const char letter : letters) {
    calls.push_back(letter == '?' ? std::nullopt : std::optional(Sign(Gather(0, letter))));
  }
  return MismatchError(rank, calls).rank();
}

TEST(Signature, OnlyARankThatStandsAgainstAMajorityIsBlamed) {
  for (const auto& [letters, odd] : std::vector<std::pair<std::string, int>>{{"ab", kNoRank},
                                                                             {"baa", 0},
                                                                             {"aba", 1},
                                                                             {"abc", kNoRank},
                                                                             {"aabb", kNoRank},
                                                                             {"aaab", 3},
                                                                             {"abaca", 1},
                                                                             {"aab?", kNoRank},
                                                                             {"aab?a", 2},
                                                                             {"bba??", kNoRank}}) {
    for (int rank = 0; rank < std::ssize(letters); ++rank) {
      if (letters[rank] == '?') continue;
      EXPECT_EQ(Blamed(letters, rank), odd) << letters << " on rank " << rank;
    }
  }
}

TEST(Signature, EachFormOfTheNormDiffersAndIsNamed) {
  const auto sign = [](int number) {
    return Sign({.collective = Collective::kAllReduceRmsNorm,
                 .dtype = DType::kFloat16,
                 .count = 2 * kMaxHiddenSize,
                 .columns = kMaxHiddenSize,
                 .norm = {(number & 1) == 0, (number & 2) != 0, (number & 4) != 0,
                          static_cast<Quantization>(number / 8)}});
  };
  constexpr int kForms = 8 * kQuantizationCount;
  for (int one = 0; one < kForms; ++one) {
    for (int other = 0; other < kForms; ++other) {
      EXPECT_EQ(sign(one).AgreesWith(sign(other)), one == other);
      EXPECT_EQ(Describe(sign(one)) == Describe(sign(other)), one == other);
    }
  }
  EXPECT_EQ(Describe(sign(0)), "all_reduce_rms_norm(65536 x float16, rows of 32768)");
  EXPECT_EQ(Describe(sign(kForms - 1)),
            "all_reduce_rms_norm(65536 x float16, rows of 32768, no residual, a float32 weight, a "
            "weight offset, FP8 per row)");
}

TEST(Signature, CallsAgreeOnlyIfEveryFieldDoes) {
  std::mt19937_64 random(1);
  const auto draw = [&] {
    const auto pick = [&](std::initializer_list<uint64_t> values) {
      return values.begin()[random() % values.size()];
    };
    Shape shape = {.collective = static_cast<Collective>(pick({0, 2, 3, 4})),
                   .dtype = static_cast<DType>(pick({2, 7})),
                   .count = pick({1ULL << 24, 1ULL << 39})};
    if (shape.traits().reduces) shape.op = static_cast<ReduceOp>(pick({0, 4, 32}));
    if (shape.traits().from_root) shape.root = static_cast<int>(pick({0, 1023}));
    if (shape.traits().has_rows) shape.columns = pick({1, 1 << 17, 1 << 22, 1 << 23});
    return shape;
  };
  for (int i = 0; i < 5000; ++i) {
    const Shape a = draw();
    const Shape b = draw();
    const auto fields = [](const Shape& s) {
      return std::tuple(s.collective, s.dtype, s.op, s.root, s.count, s.columns);
    };
    ASSERT_EQ(Sign(a).AgreesWith(Sign(b)), fields(a) == fields(b))
        << Describe(Sign(a)) << " and " << Describe(Sign(b));
    ASSERT_EQ((Sign(a).kind | Sign(a).size) >> 56, 0U);
  }
}

TEST(Signature, BytesStandForAnyTypeOnlyWhereDataIsMoved) {
  Shape bytes = Gather(static_cast<int>(DType::kUint8), 8);
  Shape signs = Gather(static_cast<int>(DType::kInt8), 8);
  EXPECT_TRUE(Sign(bytes).AgreesWith(Sign(signs)));
  EXPECT_FALSE(Sign(bytes).AgreesWith(Sign(Gather(OpaqueType("<i2"), 10))));
  bytes.collective = signs.collective = Collective::kAllReduce;
  EXPECT_FALSE(Sign(bytes).AgreesWith(Sign(signs)));
}

TEST(Signature, TheUsualNamesAndSwappedDimensionsDiffer) {
  std::set<int32_t> values;
  size_t names = 0;
  for (const char* order : {"<", ">", "|"}) {
    for (const char* kind : {"b", "i", "u", "f", "c", "S", "U", "V"}) {
      for (const int size : {1, 2, 4, 8, 16, 32}) {
        values.insert(OpaqueType(std::string(order) + kind + std::to_string(size)));
        ++names;
      }
    }
  }
  EXPECT_EQ(values.size(), names);
  for (uint64_t rows = 1; rows < 8192; ++rows) {
    ASSERT_NE(WithDimensions(7, std::array<uint64_t, 2>{rows, 8192}),
              WithDimensions(7, std::array<uint64_t, 2>{8192, rows}));
  }
  Shape shape;
  for (const int32_t type : {-1, 12, 1000, 0xffff, INT32_MAX, INT32_MIN}) {
    EXPECT_FALSE(SetType(type, shape) || SetType(WithDimensions(type, {}), shape)) << type;
  }
}

TEST(Signature, IsDescribedInTheCallersTerms) {
  EXPECT_EQ(Describe(Sign(Gather(7, 32))), "all_gather(8 x float32)");
  EXPECT_EQ(Describe(Sign({})), "barrier()");
  EXPECT_EQ(Describe(Sign({Collective::kBroadcast, DType::kUint8, {}, 3, 5})),
            "broadcast(5 x uint8, root 3)");
  EXPECT_EQ(Describe(Sign({Collective::kAllToAllTranspose, DType::kFloat16, {}, 0, 40, 10})),
            "alltoall_transpose(40 x float16, rows of 10)");
}

}  // namespace
}  // namespace allfold
