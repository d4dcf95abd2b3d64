#include "core/call/arguments.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "core/base/error.h"

namespace allfold {
namespace {

constexpr uint64_t kByteLimit = uint64_t{1} << 48;

[[noreturn]] void Refuse(const std::string& message) {
  throw Error(ErrorCode::kInvalidArgument, message);
}

void CheckNorm(const Call& call) {
  const NormOperands& norm = call.norm;
  if (!std::isfinite(norm.epsilon) || norm.epsilon < 0) {
    Refuse("epsilon must be finite and not negative");
  }
  if (!std::isfinite(norm.weight_offset)) Refuse("weight_offset must be finite");
  if (call.shape.norm.quantization == Quantization::kNone &&
      (norm.quantized_output != nullptr || norm.scales != nullptr)) {
    Refuse("quantized_output or scales is given, but no quantization");
  }
}

constexpr unsigned kNothing = 0;
constexpr unsigned kInput = 1;
constexpr unsigned kResidual = 2;

// The input comes first, then any residual, and the written buffers last.
Extents ExtentsOf(const Call& call, int rank, int world_size) {
  Extents extents;
  extents.count = 0;
  const auto add = [&](const Extent& extent) { extents.items[extents.count++] = extent; };
  const uint64_t size = OutputBytes(call.shape, world_size);
  if (size == 0) return extents;
  if (call.shape.Sends(rank)) add({"input", call.input, InputBytes(call.shape, world_size), false});
  if (call.shape.traits().epilogue == Epilogue::kRmsNorm) {
    const Shape& shape = call.shape;
    const NormOperands& norm = call.norm;
    if (shape.norm.adds_residual) add({"residual", norm.residual, size, false});
    const DType weight = shape.norm.wide_weight ? DType::kFloat32 : shape.dtype;
    add({"weight", norm.weight, shape.columns * SizeOf(weight), false, kNothing, weight});
    if (shape.norm.quantization != Quantization::kNone) {
      add({"scales", norm.scales,
           shape.norm.ScaleCount(shape.count / shape.columns) * sizeof(float),
           shape.norm.quantization == Quantization::kFp8PerRow, kNothing, DType::kFloat32});
      add({"quantized_output", norm.quantized_output, shape.count, true, kNothing,
           DType::kFloat8E4M3});
    }
    if (norm.residual_output != nullptr) {
      add({"residual_output", norm.residual_output, size, true,
           shape.norm.adds_residual ? kInput | kResidual : kInput});
    }
  }
  if (call.shape.Receives(rank)) add({"output", call.output, size, true, kInput});
  return extents;
}

// Whether the shorter is all of the longer, or this rank's own part of it.
bool IsOwnPart(int rank, const Extent& shorter, const Extent& longer) {
  if (shorter.size > longer.size) return IsOwnPart(rank, longer, shorter);
  return shorter.begin() == longer.begin() + (shorter.size < longer.size ? rank * shorter.size : 0);
}

std::string OverlapRule(const Traits& traits) {
  if (!traits.in_place) return std::string(traits.name) + " does not work in place";
  if (traits.epilogue == Epilogue::kRmsNorm) {
    return "output may equal input, and residual_output may equal residual or input";
  }
  if (traits.input == traits.output) return "they must be equal or apart";
  return std::string(traits.input < traits.output ? "input must be apart from output"
                                                  : "output must be apart from input") +
         ", or exactly this rank's part of it";
}

}  // namespace

void CheckRank(const char* name, int rank, int world_size) {
  if (rank >= 0 && rank < world_size) return;
  Refuse(std::string(name) + " " + std::to_string(rank) + " is out of range; the ranks are 0 to " +
         std::to_string(world_size - 1));
}

Shape MatrixShape(Collective collective, DType dtype, uint64_t rows, uint64_t columns,
                  int world_size) {
  Shape shape = {.collective = collective, .dtype = dtype, .columns = columns};
  if (shape.traits().scatters && rows % world_size != 0) {
    Refuse("rows is " + std::to_string(rows) + ", which the world size, " +
           std::to_string(world_size) + ", does not divide");
  }
  if (shape.traits().epilogue == Epilogue::kRmsNorm && (columns == 0 || columns > kMaxHiddenSize)) {
    Refuse("hidden_size is " + std::to_string(columns) + "; it must be from 1 to " +
           std::to_string(kMaxHiddenSize));
  }
  if (__builtin_mul_overflow(rows, columns, &shape.count)) {
    Refuse("the count of " + std::to_string(rows) + " rows of " + std::to_string(columns) +
           " elements overflows");
  }
  return shape;
}

bool IsWideWeight(DType weight, DType rows) {
  if (weight == rows || weight == DType::kFloat32) return weight != rows;
  Refuse(std::string("weight_dtype is ") + FindDType(static_cast<int>(weight))->name +
         (weight == DType{} ? " (0: is it unset?)" : "") +
         "; it must be float32 or the dtype of the input, " +
         FindDType(static_cast<int>(rows))->name);
}

void CheckShape(const Shape& shape, int world_size) {
  const Traits& traits = shape.traits();
  const bool in_parts = std::max(traits.input, traits.output) == Length::kCountForEachRank;
  uint64_t bytes = 0;
  if (__builtin_mul_overflow(shape.count, SizeOf(shape.dtype) * (in_parts ? world_size : 1),
                             &bytes) ||
      bytes >= kByteLimit) {
    Refuse("count " + std::to_string(shape.count) +
           " overflows the largest buffer, which is below 2^48 bytes");
  }
  if (traits.reduces && shape.opaque_type != 0) {
    Refuse(std::string(traits.name) + " cannot take an opaque dtype, which can only be moved");
  }
  if (!Takes(shape.dtype, shape.op)) {
    Refuse(std::string("the op ") + kReduceOps[FindReduceOp(static_cast<int>(shape.op))].name +
           " does not take the dtype " + FindDType(static_cast<int>(shape.dtype))->name);
  }
  CheckRank("root", shape.root, world_size);
  if (traits.epilogue == Epilogue::kRmsNorm && !Is<kActivation>(shape.dtype)) {
    Refuse("the fused norm's dtype must be float16, bfloat16 or float32");
  }
}

void CheckExtent(const Extent& extent) {
  if (extent.data == nullptr) Refuse(std::string(extent.name) + " is NULL");
  if (extent.size > UINTPTR_MAX - extent.begin()) {
    Refuse(std::string(extent.name) + " runs past the end of the address space");
  }
}

void CheckBuffer(const Extent& extent, DType dtype) {
  CheckExtent(extent);
  if ((extent.begin() & (SizeOf(dtype) - 1)) == 0) return;
  Refuse(std::string(extent.name) + " is not aligned to its element size, " +
         std::to_string(SizeOf(dtype)) + " bytes");
}

Extents CheckCall(const Call& call, int rank, int world_size) {
  CheckShape(call.shape, world_size);
  const Traits& traits = call.shape.traits();
  if (traits.epilogue == Epilogue::kRmsNorm) CheckNorm(call);
  const Extents extents = ExtentsOf(call, rank, world_size);
  for (size_t i = extents.count; i-- > 0;) {
    const Extent& extent = extents.items[i];
    CheckBuffer(extent, extent.dtype.value_or(call.shape.dtype));
    for (size_t j = i + 1; j < extents.count; ++j) {
      const Extent& later = extents.items[j];
      if (later.written && extent.begin() < later.begin() + later.size &&
          later.begin() < extent.begin() + extent.size &&
          !(traits.in_place && (later.may_replace >> i & 1) != 0 &&
            IsOwnPart(rank, extent, later))) {
        Refuse(std::string(extent.name) + " and " + later.name + " overlap; " +
               OverlapRule(traits));
      }
    }
  }
  return extents;
}

}  // namespace allfold
