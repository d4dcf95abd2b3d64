#include "core/call.h"

#include <array>
#include <cstdio>
#include <string>

namespace allfold {
namespace {

// Signature::kind, from the lowest bit: collective 4, dtype 4, op 4, then the root or the columns.
constexpr int kDetailShift = 12;
constexpr uint64_t kDetailMask = (uint64_t{1} << 44) - 1;

constexpr std::array kCollectives = {"all_reduce",         "all_gather",         "reduce_scatter",
                                     "broadcast",          "alltoall_transpose", "barrier",
                                     "all_reduce_rms_norm"};

template <size_t N>
std::string NameOf(const std::array<const char*, N>& names, uint64_t field) {
  return (field & 15) < N ? names[field & 15] : "unknown";
}

}  // namespace

std::string Describe(const Signature& signature) {
  static constexpr std::array kDTypes = {"int8",   "uint8",   "int32",   "uint32",  "int64",
                                         "uint64", "float16", "float32", "float64", "bfloat16"};
  static constexpr std::array kOps = {"sum", "prod", "max", "min", "avg"};

  const std::string name = NameOf(kCollectives, signature.kind);
  const std::string start =
      name + "(" + std::to_string(signature.count) + " x " + NameOf(kDTypes, signature.kind >> 4);
  const std::string detail = std::to_string(signature.kind >> kDetailShift);
  switch (static_cast<Collective>(signature.kind & 15)) {
    case Collective::kAllReduce:
    case Collective::kReduceScatter:
      return start + ", " + NameOf(kOps, signature.kind >> 8) + ")";
    case Collective::kBroadcast:
      return start + ", root " + detail + ")";
    case Collective::kAllToAllTranspose:
    case Collective::kAllReduceRmsNorm:
      return start + ", rows of " + detail + ")";
    case Collective::kAllGather:
      return start + ")";
    default:
      return name + "()";
  }
}

const char* CollectiveName(Collective collective) {
  return kCollectives[static_cast<size_t>(collective)];
}

uint64_t InputBytes(const Shape& shape, int world_size) {
  const uint64_t parts = shape.collective == Collective::kReduceScatter ? world_size : 1;
  return parts * shape.count * SizeOf(shape.dtype);
}

uint64_t OutputBytes(const Shape& shape, int world_size) {
  const uint64_t parts = shape.collective == Collective::kAllGather ? world_size : 1;
  return parts * shape.count * SizeOf(shape.dtype);
}

Signature Sign(const Shape& shape) {
  const uint64_t detail = (shape.columns + shape.root) & kDetailMask;
  return {.kind = static_cast<uint64_t>(shape.collective) |
                  static_cast<uint64_t>(shape.dtype) << 4 | static_cast<uint64_t>(shape.op) << 8 |
                  detail << kDetailShift,
          .count = shape.count};
}

Error MismatchError(int rank, const Signature& own, int peer, const Signature& peers) {
  return {ErrorCode::kMismatch,
          "rank " + std::to_string(peer) + " called " + Describe(peers) + " while rank " +
              std::to_string(rank) + " called " + Describe(own) +
              "; every rank must make the same calls in the same order",
          peer};
}

Error TimeoutError(int rank, int missing_peer, std::chrono::nanoseconds timeout) {
  std::array<char, 32> seconds{};
  (void)std::snprintf(seconds.data(), seconds.size(), "%g",
                      std::chrono::duration<double>(timeout).count());
  return {ErrorCode::kTimeout,
          "rank " + std::to_string(missing_peer) + " did not arrive: rank " + std::to_string(rank) +
              " waited " + seconds.data() +
              " s for it; check that it is running and makes the same calls, or raise the timeout",
          missing_peer};
}

Error InterruptedError(int rank) {
  return {ErrorCode::kAborted, "rank " + std::to_string(rank) + " was interrupted", rank};
}

}  // namespace allfold
