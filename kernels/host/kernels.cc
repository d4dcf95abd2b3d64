#include "kernels/host/kernels.h"

#include <array>
#include <cstring>
#include <memory>
#include <type_traits>

#include "kernels/host/float_mode.h"
#include "kernels/host/loops.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace allfold::host {
namespace {

const Loops& LoopsFor([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::kAvx512) return kAvx512Loops;
  if (isa == Isa::kAvx2) return kAvx2Loops;
#elif defined(__aarch64__)
  if (isa == Isa::kNeon) return kNeonLoops;
#endif
  return kPortableLoops;
}

// Room for padded copies of the last, partial block of each source.
template <size_t kSources>
struct Tails {
  alignas(kBlockBytes) std::array<std::array<std::byte, kBlockBytes>, kSources> blocks;
  std::array<const std::byte*, kSources> sources;
};

// Runs that block on the copies, so that no loop touches a byte beyond a buffer.
template <size_t kSources>
void ReduceTail(const Loops& loops, DType dtype, ReduceOp op, const Reduction& whole, size_t bytes,
                Tails<kSources>& tails) {
  auto& [blocks, sources] = tails;
  for (size_t source = 0; source < whole.source_count; ++source) {
    blocks[source] = {};
    std::memcpy(blocks[source].data(), whole.sources[source] + whole.bytes, bytes);
    sources[source] = blocks[source].data();
  }
  std::byte* const result = blocks[0].data();
  loops.reduce(dtype, op,
               {sources.data(), whole.source_count, kBlockBytes, result, nullptr, 0, kBlockBytes});
  std::memcpy(whole.output + whole.bytes, result, bytes);
  for (std::byte* const copy : std::span(whole.copies, whole.copy_count)) {
    std::memcpy(copy + whole.bytes, result, bytes);
  }
}

void ReduceTail(const Loops& loops, DType dtype, ReduceOp op, const Reduction& whole,
                size_t bytes) {
  constexpr size_t kSourcesOnTheStack = 64;
  if (whole.source_count > kSourcesOnTheStack) {
    return ReduceTail(loops, dtype, op, whole, bytes,
                      *std::make_unique_for_overwrite<Tails<kMaxSources>>());
  }
  Tails<kSourcesOnTheStack> tails;
  ReduceTail(loops, dtype, op, whole, bytes, tails);
}

template <typename T>
void Divide(size_t divisor, size_t bytes, std::byte* sums) {
  using Wide = std::common_type_t<T, int>;  // It holds any divisor.
  for (size_t at = 0; at < bytes; at += sizeof(T)) {
    T value{};
    std::memcpy(&value, sums + at, sizeof(T));
    value = static_cast<T>(value / static_cast<Wide>(divisor));
    std::memcpy(sums + at, &value, sizeof(T));
  }
}

void DivideIntegers(DType dtype, size_t divisor, size_t bytes, std::byte* sums) {
  switch (dtype) {
    case DType::kInt8:
      return Divide<int8_t>(divisor, bytes, sums);
    case DType::kUint8:
      return Divide<uint8_t>(divisor, bytes, sums);
    case DType::kInt16:
      return Divide<int16_t>(divisor, bytes, sums);
    case DType::kUint16:
      return Divide<uint16_t>(divisor, bytes, sums);
    case DType::kInt32:
      return Divide<int32_t>(divisor, bytes, sums);
    case DType::kUint32:
      return Divide<uint32_t>(divisor, bytes, sums);
    case DType::kInt64:
      return Divide<int64_t>(divisor, bytes, sums);
    case DType::kUint64:
      return Divide<uint64_t>(divisor, bytes, sums);
    case DType::kBool:
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kFloat16:
    case DType::kFloat32:
    case DType::kFloat64:
    case DType::kBfloat16:
      return;  // Bool has no average, and the loops divide floats before they round.
  }
}

}  // namespace

bool IsSupported(Isa isa) {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (isa == Isa::kAvx512) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
  if (isa == Isa::kAvx2) {
    std::array<unsigned, 4> leaf{};
    __cpuid(1, leaf[0], leaf[1], leaf[2], leaf[3]);
    return __builtin_cpu_supports("avx2") && (leaf[2] & bit_F16C) != 0;
  }
#elif defined(__aarch64__)
  if (isa == Isa::kNeon) return true;
#endif
  return isa == Isa::kPortable;
}

Isa BestIsa() {
  for (const Isa isa : {Isa::kAvx512, Isa::kAvx2, Isa::kNeon}) {
    if (IsSupported(isa)) return isa;
  }
  return Isa::kPortable;
}

const char* NameOf(Isa isa) {
  static constexpr std::array kNames = {"portable", "avx2", "avx512", "neon"};
  return kNames[static_cast<size_t>(isa)];
}

void Reduce(Isa isa, DType dtype, ReduceOp op, std::span<const std::byte* const> sources,
            size_t bytes, std::byte* output, std::span<std::byte* const> copies) {
  if (bytes == 0) return;
  const DefaultFloatMode mode;
  const Loops& loops = LoopsFor(isa);
  const size_t tail = bytes % kBlockBytes;
  // About as many lines are asked for as a core can have on their way.
  const size_t lead = kBlockBytes * (sources.size() <= 2 ? 16 : (sources.size() <= 4 ? 4 : 2));
  const Reduction whole = {sources.data(), sources.size(), bytes - tail, output,
                           copies.data(),  copies.size(),  lead};
  for (size_t at = 0; at < std::min(lead, whole.bytes); at += kBlockBytes) Prefetch(whole, at);
  loops.reduce(dtype, op, whole);
  if (tail != 0) ReduceTail(loops, dtype, op, whole, tail);
  if (op == ReduceOp::kAvg) {
    DivideIntegers(dtype, sources.size(), bytes, output);
    for (std::byte* const copy : copies) std::memcpy(copy, output, bytes);
  }
}

void AddRmsNorm(Isa isa, const RmsNormRows& rows) {
  const DefaultFloatMode mode;
  const size_t row_bytes = rows.hidden_size * SizeOf(rows.dtype);
  const NormOperands& operands = rows.operands;
  const bool quantizes = rows.form.quantization != Quantization::kNone;
  for (size_t row = 0; row < rows.rows; ++row) {
    const size_t at = row * row_bytes;
    std::byte* const values = rows.values + at;
    std::byte* const hidden = operands.residual_output != nullptr
                                  ? static_cast<std::byte*>(operands.residual_output) + at
                                  : values;
    if (rows.form.adds_residual) {
      const std::array<const std::byte*, 2> terms = {
          values, static_cast<const std::byte*>(operands.residual) + at};
      Reduce(isa, rows.dtype, ReduceOp::kSum, terms, row_bytes, hidden);
    } else if (hidden != values) {
      std::memcpy(hidden, values, row_bytes);
    }
    LoopsFor(isa).normalize(
        rows.dtype, {.values = hidden,
                     .hidden_size = rows.hidden_size,
                     .form = rows.form,
                     .weight = static_cast<const std::byte*>(operands.weight),
                     .weight_offset = operands.weight_offset,
                     .epsilon = operands.epsilon,
                     .output = values,
                     .quantized_output = static_cast<std::byte*>(operands.quantized_output) +
                                         (quantizes ? row * rows.hidden_size : 0),
                     .scale = operands.scales +
                              (rows.form.quantization == Quantization::kFp8PerRow ? row : 0)});
  }
}

void FillWithNan(DType dtype, size_t bytes, std::byte* output) {
  if (!Is<kNanFilled>(dtype) || bytes == 0) return;
  std::memset(output, 0xff, bytes);
  const size_t size = SizeOf(dtype);
  for (size_t top = size - 1; top < bytes; top += size) output[top] = std::byte{0x7f};
}

}  // namespace allfold::host
