#include "core/call/signature.h"

#include <type_traits>

namespace allfold {
namespace {

// A prime below 2^15. Shapes that only swap two dimensions below it always get different digests.
constexpr uint32_t kDigests = 32749;
constexpr uint32_t kFirstOpaque = 0x8000;
static_assert(kFirstOpaque + kDigests <= Signature::kAnyType);

// Rows this long are few, so their number stands in for their length.
constexpr uint64_t kLongRow = uint64_t{1} << (Signature::kOpShift - 1);

// The fused norm's rows are short, which leaves these bits for its form.
constexpr uint64_t kNoResidual = 2 * kMaxHiddenSize;
constexpr uint64_t kWideWeight = 2 * kNoResidual;
constexpr uint64_t kOffsetWeight = 2 * kWideWeight;
static_assert(kOffsetWeight < kLongRow);

uint64_t BitsOf(const NormForm& form) {
  return (form.adds_residual ? 0 : kNoResidual) | (form.wide_weight ? kWideWeight : 0) |
         (form.offsets_weight ? kOffsetWeight : 0) |
         static_cast<uint64_t>(form.quantization) << Signature::kOpShift;
}

std::string DescribeNorm(uint64_t detail, Quantization quantization) {
  std::string text = ", rows of " + std::to_string(detail % kNoResidual);
  if ((detail & kNoResidual) != 0) text += ", no residual";
  if ((detail & kWideWeight) != 0) text += ", a float32 weight";
  if ((detail & kOffsetWeight) != 0) text += ", a weight offset";
  if (quantization == Quantization::kFp8Static) text += ", static FP8";
  if (quantization == Quantization::kFp8PerRow) text += ", FP8 per row";
  return text;
}

template <typename Values>
uint32_t Digest(const Values& values) {
  uint32_t digest = 1;
  for (const auto value : values) {
    digest =
        (digest * 12554 + static_cast<std::make_unsigned_t<decltype(value)>>(value) % kDigests) %
        kDigests;
  }
  return digest;
}

// What a signature counts for each element.
uint64_t UnitOf(const Signature& signature) {
  const uint64_t collective = signature.size >> Signature::kCollectiveShift;
  const DTypeRow* const dtype = FindDType(signature.type());
  const bool reduces = collective < kCollectives.size() && kCollectives[collective].reduces;
  return dtype != nullptr && !reduces ? dtype->size : 1;
}

std::string Said(int rank, const Signature& signature) {
  return "rank " + std::to_string(rank) + " called " + Describe(signature);
}

}  // namespace

int32_t OpaqueType(std::string_view name) {
  return static_cast<int32_t>(kFirstOpaque + Digest(name));
}

int32_t WithDimensions(int32_t type, std::span<const uint64_t> dimensions) {
  Shape shape;
  if (!SetType(type, shape)) return type;
  return (type & 0xffff) | static_cast<int32_t>((Digest(dimensions) + 1) << 16);
}

bool SetType(int32_t type, Shape& shape) {
  const uint32_t number = type & 0xffff;
  const uint32_t dimensions = static_cast<uint32_t>(type) >> 16;
  const bool opaque = number - kFirstOpaque < kDigests;
  if (dimensions > kDigests || (!opaque && FindDType(number) == nullptr)) return false;
  shape.dtype = opaque ? DType::kUint8 : static_cast<DType>(number);
  shape.opaque_type = opaque ? number : 0;
  shape.dimensions = dimensions;
  return true;
}

// A call that only moves data is counted in bytes, and as uint8 says nothing of its type.
Signature Sign(const Shape& shape) {
  const bool moves = !shape.traits().reduces;
  const uint64_t unit = moves ? SizeOf(shape.dtype) : 1;
  auto type = static_cast<uint64_t>(shape.dtype);
  if (moves && shape.dtype == DType::kUint8) {
    type = shape.opaque_type != 0 ? shape.opaque_type : Signature::kAnyType;
  }
  const uint64_t row = shape.columns * unit;
  const uint64_t detail =
      row < kLongRow ? row + shape.root : kLongRow + shape.count / shape.columns % kLongRow;
  return {.kind = detail | BitsOf(shape.norm) |
                  FindReduceOp(static_cast<int>(shape.op)) << Signature::kOpShift |
                  type << Signature::kTypeShift |
                  uint64_t{shape.dimensions} << Signature::kShapeShift,
          .size = shape.count * unit | static_cast<uint64_t>(shape.collective)
                                           << Signature::kCollectiveShift};
}

std::string DescribeElements(const Signature& signature, bool counted) {
  const DTypeRow* const dtype = FindDType(signature.type());
  const uint64_t size = signature.size % (uint64_t{1} << Signature::kCollectiveShift);
  std::string text = counted ? std::to_string(size / UnitOf(signature)) : "n";
  if (dtype != nullptr || signature.type() == Signature::kAnyType) {
    text.append(" x ").append(dtype != nullptr ? dtype->name : "uint8");
  } else {
    text += " bytes of type #" + std::to_string(signature.type() - kFirstOpaque);
  }
  if (signature.shape() != Signature::kAnyShape)
    text += ", shape #" + std::to_string(signature.shape());
  return text;
}

std::string Describe(const Signature& signature) {
  const uint64_t collective = signature.size >> Signature::kCollectiveShift;
  const uint64_t op = signature.kind >> Signature::kOpShift & 15;
  if (collective >= kCollectives.size() || op >= kReduceOps.size()) return "unknown()";
  const Traits& traits = kCollectives[collective];
  std::string text = std::string(traits.name) + "(";
  if (traits.input == Length::kNone) return text + ")";

  text += DescribeElements(signature, !traits.by_messages);
  const uint64_t detail = signature.kind % (2 * kLongRow);
  if (traits.epilogue == Epilogue::kRmsNorm) {
    return text + DescribeNorm(detail, static_cast<Quantization>(op)) + ")";
  }
  if (traits.reduces) text.append(", ").append(kReduceOps[op].name);
  if (traits.from_root || traits.to_root) text += ", root " + std::to_string(detail);
  if (traits.has_rows) {
    text += detail < kLongRow ? ", rows of " + std::to_string(detail / UnitOf(signature))
                              : ", " + std::to_string(detail - kLongRow) + " rows";
  }
  return text + ")";
}

Error MismatchError(int rank, std::span<const std::optional<Signature>> calls) {
  const auto size = static_cast<int>(calls.size());
  const auto is = [&](bool agreed, int one, int other) {
    return calls[one] && calls[other] && calls[one]->AgreesWith(*calls[other]) == agreed;
  };
  const auto most_are = [&](bool agreed, int one) {
    int count = 0;
    for (int other = 0; other < size; ++other) count += is(agreed, one, other) ? 1 : 0;
    return 2 * count > size;
  };
  const auto error = [&](int first, int second, int blamed) {
    const Signature one = calls[first].value_or(Signature());
    const Signature other = calls[second].value_or(Signature());
    const bool arrays =
        one.size == other.size && (one.type() >= kFirstOpaque || other.type() >= kFirstOpaque ||
                                   one.shape() != other.shape());
    return Error(ErrorCode::kMismatch,
                 Said(first, one) + " while " + Said(second, other) +
                     "; every rank must make the same calls in the same order" +
                     (arrays ? ", on arrays of one type and shape" : ""),
                 blamed);
  };
  int peer = rank;
  for (int odd = 0; odd < size; ++odd) {
    if (peer == rank && is(false, rank, odd)) peer = odd;
    if (!most_are(false, odd)) continue;
    for (int usual = 0; usual < size; ++usual) {
      if (is(false, odd, usual) && most_are(true, usual)) return error(odd, usual, odd);
    }
  }
  return error(peer, rank, kNoRank);
}

}  // namespace allfold
